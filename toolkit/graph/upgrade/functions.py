"""Inlining a model's own functions, which the other passes do not look into."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass


def inline_functions(model: ir.Model) -> bool:
    """Inline the model's own functions, except any that were written for another opset."""

    def has_same_opsets(function: ir.Function) -> bool:
        versions = function.opset_imports.items()
        return all(model.opset_imports.get(domain, own) == own for domain, own in versions)

    return InlinePass(has_same_opsets)(model).modified
