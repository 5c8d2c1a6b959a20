"""MONAI's networks, for setting a variant against the field."""

from torch import Tensor, nn

from segexp.errors import import_extra
from segexp.models.init import initialise
from segexp.models.layers import convolutions
from segexp.models.network import Network, normalises_per_image
from segexp.specs.data import Plan
from segexp.specs.geometry import Geometry
from segexp.specs.network import NetworkSpec


class Reference(Network):
    def __init__(self, spec: NetworkSpec, plan: Plan, seed: int) -> None:
        from monai.networks import nets

        super().__init__()
        model, body = spec.model, nn.Module()
        in_channels, classes = plan.in_channels, len(plan.classes) + 1
        image = Geometry(plan.spatial_dims, plan.anisotropy, plan.patch_size)
        ends = {
            "spatial_dims": plan.spatial_dims,
            "in_channels": in_channels,
            "out_channels": classes,
        }
        if model.architecture == "dynunet":
            levels = image.levels(model.depth)
            halvings = [level.stride for level in levels[:-1]]
            body = nets.DynUNet(
                **ends,  # type: ignore[arg-type]
                kernel_size=[level.kernel for level in levels],
                strides=[image.per_axis(1), *halvings],
                upsample_kernel_size=halvings,
                filters=model.level_channels,
            )
            self.stride, last = levels[-1].scale, "output_block"
        elif model.architecture == "segresnet":
            body = nets.SegResNet(**ends, init_filters=model.level_channels[0])  # type: ignore[arg-type]
            self.stride, last = image.per_axis(8), "conv_final"
        else:
            import_extra("einops", "encoders")
            body = nets.SwinUNETR(**ends, feature_size=model.level_channels[0])  # type: ignore[arg-type]
            self.stride, last = image.per_axis(32), "out"
        self.body, self.head = body, body.get_submodule(last)
        body.set_submodule(last, nn.Identity())
        self.in_channels, self.classes = in_channels, classes
        self.sees_whole_image = normalises_per_image(self)
        initialise(self, spec.init.scheme, seed)

    def logit_layers(self) -> list[nn.Module]:
        return list(convolutions(self.head))

    def set_logit_biases(self, biases: Tensor) -> None:
        for layer in self.logit_layers():
            layer.get_parameter("bias").copy_(biases)

    def heads(self, images: Tensor) -> list[Tensor]:
        return [self.head(self.body(images))]
