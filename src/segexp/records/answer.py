"""A report's finding, for readers that cannot wait for the statistics."""

from pydantic import BaseModel

ANSWER_FILE = "answer.json"


class Answer(BaseModel):
    answer: str
    split: str = "val"
    metric: str = "dice"
