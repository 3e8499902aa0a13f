"""Recording a model's outputs, and measuring how well they agree with a baseline's."""
