"""The students, as torch trains them. `student_graphs.py` writes the same networks as ONNX."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from toolkit.backends.checks.parity import Case, read_cases
from toolkit.bundle import TOKENIZER_FILE, Bundle, BundleInfo
from toolkit.compression.distillation.jobs import Training
from toolkit.compression.distillation.student_graphs import student_graph
from toolkit.compression.distillation.training import classifier_loss, train
from toolkit.compression.distillation.training_set import Schedule, teacher_logits, unseen_classes
from toolkit.errors import Unsupported
from toolkit.graph.nodes import constant, float_shape, is_op, operand
from toolkit.graph.storage import load_model, save_model
from toolkit.hardware import default_threads, detect
from toolkit.processors.tokenization import ids_input, read_tokenizer

_WIDTH, _HIDDEN = 128, 256
_EPOCHS, _BATCH_TOKENS, _RATE = 6, 768, 3e-3


class Student(nn.Module):  # type: ignore[misc]
    """The source's frozen embeddings, made narrower; maybe a GRU; pooling; and a small head."""

    def __init__(self, table: NDArray[Any], classes: int, is_recurrent: bool) -> None:
        super().__init__()
        self.table = nn.functional.layer_norm(torch.tensor(table - table.mean(0)), table.shape[1:])
        # This runs only in training. Its result for every token is then saved as a new table.
        self.narrow = nn.Sequential(
            nn.Dropout(0.1),
            nn.Linear(table.shape[1], _HIDDEN),
            nn.GELU(),
            nn.Linear(_HIDDEN, _WIDTH),
        )
        self.gru = nn.GRU(_WIDTH, _WIDTH, bidirectional=True) if is_recurrent else None
        self.hidden = nn.Linear(_WIDTH * (4 if is_recurrent else 2), _HIDDEN)
        self.output = nn.Linear(_HIDDEN, classes)
        self.dropout = nn.Dropout(0.1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        distinct, places = ids.T.unique(return_inverse=True)
        states = nn.functional.embedding(places, self.narrow(self.table[distinct]))
        if self.gru:
            states = self.gru(states)[0]
        pooled = torch.cat([states.amax(dim=0), states.mean(dim=0)], dim=1)
        return self.output(self.hidden(self.dropout(pooled)).relu())

    def arrays(self) -> dict[str, NDArray[Any]]:
        with torch.no_grad():
            table = torch.cat(list(map(self.eval().narrow, self.table.split(4096))))
        kept = {name: own for name, own in self.state_dict().items() if "narrow" not in name}
        return {name: own.numpy() for name, own in (kept | {"table": table}).items()}


def write_student(source: Bundle, info: BundleInfo, is_recurrent: bool, training: Training) -> None:
    """Train a student on the source's embeddings, and save it as ONNX."""
    cases, table = read_cases(training.training_set), _embedding_table(source)
    # This refuses a set with one class.
    unseen_classes(info, cases)
    torch.manual_seed(0)
    # Its operations are so small that more threads mostly wait for each other.
    torch.set_num_threads(min(max(default_threads(detect()) // 2, 1), 4))
    student = Student(table, teacher_logits(info, cases[0]).shape[1], is_recurrent)

    def loss_of(batch: Case) -> torch.Tensor:
        logits = student(torch.tensor(batch.inputs[ids_input(info)]))
        return classifier_loss(logits, torch.tensor(teacher_logits(info, batch)).float())

    schedule = Schedule(training.seconds, _EPOCHS, _BATCH_TOKENS)
    train(student.parameters(), loss_of, cases, schedule, _RATE)
    save_model(student_graph(info, student.arrays()), training.output)


def _embedding_table(source: Bundle) -> NDArray[Any]:
    """Return a copy of the largest table that the source looks rows up in."""
    lookups = (node for node in load_model(source.model_path).graph if is_op(node, "Gather"))
    tables = [operand(node, 0) for node in lookups if len(float_shape(operand(node, 0)) or ()) == 2]
    table = max(map(constant, tables), key=len, default=np.empty(0))
    if len(table) < read_tokenizer(source.path / TOKENIZER_FILE).get_vocab_size():
        raise Unsupported(f"{source.info.name} has no table of embeddings for a student.", "")
    return table.copy()
