from torch.nn import functional
from torchmetrics.classification import MulticlassAccuracy

from trainer_cli import DataSpec, Model, Task


class Distillation(Task):
    target_kind = "classes"

    def __init__(self, data_spec: DataSpec, teacher: str, temperature: float = 3, share: float = 0.7):
        self.teacher = Model.load(teacher).module.requires_grad_(False).eval()
        self.class_count = data_spec.num_outputs
        self.temperature = temperature
        self.soft_weight = share

    def loss(self, outputs, batch):
        student = (outputs / self.temperature).log_softmax(1)
        teacher = (self.teacher(batch["input"]) / self.temperature).log_softmax(1)
        soft = functional.kl_div(student, teacher, reduction="batchmean", log_target=True) * self.temperature**2
        hard = functional.cross_entropy(outputs, batch["target"])
        return {"loss": self.soft_weight * soft + (1 - self.soft_weight) * hard, "soft": soft, "hard": hard}

    def metrics(self):
        return {"accuracy": MulticlassAccuracy(self.class_count, average="micro")}
