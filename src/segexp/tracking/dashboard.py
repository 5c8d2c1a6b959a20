"""A study's W&B workspace, defined in code."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from rich.console import Console

from segexp.errors import UserError, import_extra
from segexp.reporting.study import Study, load_study, study_path
from segexp.specs.report import DashboardSpec
from segexp.tracking.account import Account, find_account
from segexp.tracking.privacy import PrivacyFilter, axis_column
from segexp.typed_files import read_yaml

_DICE = "final/val/mean_dice"
_COSTS = {"parameters": "parameters", "train_flops": "FLOPs", "train_seconds": "training time"}


@dataclass(frozen=True)
class Panel:
    """A panel, and the keys that it reads from a run's history, summary and config."""

    kind: Literal["line", "bar", "scatter", "parallel"]
    title: str
    history: tuple[str, ...] = ()  # x, then y
    summary: tuple[str, ...] = ()
    config: tuple[str, ...] = ("variant",)


@dataclass(frozen=True)
class Dashboard:
    sections: dict[str, list[Panel]]
    workspace: Any  # wandb-workspaces' Workspace
    url: str | None  # None after a dry run

    def keys(self, source: Literal["history", "summary", "config"]) -> set[str]:
        """The keys that the panels need in that part of a run. W&B does not check them."""
        panels = (panel for section in self.sections.values() for panel in section)
        return {key for panel in panels for key in getattr(panel, source)}


def create_dashboard(spec: DashboardSpec) -> Dashboard:
    path = study_path(spec.study)
    study = load_study(path)
    account = find_account(spec.project, spec.entity)
    if not spec.dry_run:
        _require_online(account)
    config = study.runs[0].folder.config
    privacy = PrivacyFilter(path, [read_yaml(config)["data"]] if config.exists() else [])
    sections = _sections(study)
    workspace = _workspace(
        privacy.name(study.name), sections, account.entity or "", account.project
    )
    return Dashboard(sections, workspace, None if spec.dry_run else _save(workspace))


def print_dashboard(dashboard: Dashboard) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for name, panels in dashboard.sections.items():
        console.print(name, style="bold")
        for panel in panels:
            keys = ", ".join((*panel.history, *panel.summary, *panel.config))
            console.print(f"  {panel.title} ({panel.kind}): {keys}")
    console.print(f"Workspace: {dashboard.url}" if dashboard.url else "Dry run: nothing was sent.")


def _sections(study: Study) -> dict[str, list[Panel]]:
    def line(title: str, key: str) -> Panel:
        return Panel("line", title, history=("step", key))

    def bar(title: str, *keys: str) -> Panel:
        return Panel("bar", title, summary=keys)

    scores = [bar("Mean Dice", _DICE)]
    scores.append(bar("Dice by class", *(f"final/val/dice/{name}" for name in study.classes)))
    validation = (run.summary.scores.get("val") for run in study.runs)
    if any(found and found.mean_hd95_mm is not None for found in validation):
        scores.append(bar("HD95 (mm)", "final/val/mean_hd95_mm"))
    axes = tuple(map(axis_column, study.axes)) or ("variant",)
    scores.append(Panel("parallel", "Axes and Dice", summary=(_DICE,), config=(*axes, "seed")))
    return {
        "Final scores": scores,
        "Learning curves": [
            line("Training loss", "train/loss"),
            line("Validation Dice", "val/mean_dice"),
            *(line(f"Validation Dice, {name}", f"val/dice/{name}") for name in study.classes),
            line("Learning rate", "train/lr"),
        ],
        "Cost": [
            *(
                Panel("scatter", f"Dice against {name}", summary=(key, _DICE), config=())
                for key, name in _COSTS.items()
            ),
            bar("Slices per second", "slices_per_second"),
        ],
    }


def _workspace(study: str, sections: dict[str, list[Panel]], entity: str, project: str) -> Any:
    ws = import_extra("wandb_workspaces.workspaces", "dashboard")
    # The library rewrites `=` even inside a filter's quotes, and then parses it as Python.
    escaped = re.sub(r"[^A-Za-z0-9]", lambda match: f"\\U{ord(match[0]):08x}", study)
    return ws.Workspace(
        entity=entity,
        project=project,
        name="segexp " + re.sub(r"[^\w .,-]", "-", study),  # W&B refuses symbols, even `=`
        sections=[
            ws.Section(name=name, panels=list(map(_wandb_panel, panels)), is_open=True)
            for name, panels in sections.items()
        ],
        settings=ws.WorkspaceSettings(x_axis="step"),
        runset_settings=ws.RunsetSettings(
            filters=f'Metric("Group") == "{escaped}"', groupby=[ws.Config("variant")]
        ),
    )


def _wandb_panel(panel: Panel) -> Any:
    wr = import_extra("wandb_workspaces.reports.v2", "dashboard")
    by_variant = {"groupby": "variant", "groupby_aggfunc": "mean", "groupby_rangefunc": "stddev"}
    summary = [wr.SummaryMetric(key) for key in panel.summary]
    match panel.kind:
        case "line":
            x, *y = panel.history
            return wr.LinePlot(title=panel.title, x=x, y=y, **by_variant)
        case "bar":
            return wr.BarPlot(title=panel.title, metrics=list(panel.summary), **by_variant)
        case "scatter":
            return wr.ScatterPlot(title=panel.title, x=summary[0], y=summary[1])
        case "parallel":
            metrics = [*map(wr.Config, panel.config), *summary]
            columns = [wr.ParallelCoordinatesPlotColumn(metric=metric) for metric in metrics]
            return wr.ParallelCoordinatesPlot(title=panel.title, columns=columns)


def _require_online(account: Account) -> None:
    if account.mode != "online":
        raise UserError(f"{account.why_not_online}. Change that, or use dry_run=true.")
    if not account.entity:
        raise UserError("Name the W&B team or user with entity=NAME, or WANDB_ENTITY in .env.")


def _save(workspace: Any) -> str:
    try:
        return workspace.save().url
    except Exception as error:  # W&B's client raises its own, its transport's and builtin errors
        raise UserError(
            f"W&B did not save the workspace in {workspace.entity}/{workspace.project}: {error}. "
            "Check the key, and that the study's runs were synced to that project."
        ) from error
