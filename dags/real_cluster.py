"""PopTorch on a real cluster. It has been checked against Graphcore's CRD, but has not run on IPUs."""

from airflow.sdk import DAG, task

from airflow_ipu import Host, Storage

with DAG("ipu_real_cluster", is_paused_upon_creation=True, doc_md=__doc__):

    @task.ipu(
        image="graphcore/pytorch:3.3.0",
        ipus=1,
        host=Host(cpu=8, memory="32Gi", shared_memory="10Gi"),
        storage=Storage(claim="models"),
    )
    def fit_line(steps: int) -> float:
        import os

        import poptorch
        import torch

        class Line(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def forward(self, x, y):
                guess = self.layer(x)
                return guess, torch.nn.functional.mse_loss(guess, y)

        model = Line()
        step = poptorch.trainingModel(model, optimizer=poptorch.optim.SGD(model.parameters(), lr=0.1))
        for _ in range(steps):
            x = torch.rand(32, 1)
            _, loss = step(x, 3 * x + 1)
        torch.save(model.state_dict(), os.path.join(os.environ["IPU_CHECKPOINT_DIR"], "line.pt"))
        return float(loss)

    fit_line(500)
