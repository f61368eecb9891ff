"""Python functions on IPUs, with arguments in and return values out."""

from airflow.sdk import dag, task


@dag(doc_md=__doc__)
def ipu_taskflow():
    @task.ipu(image="sandbox.invalid/python", ipus=2)
    def count_primes(below: int) -> int:
        import math

        return sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in range(2, below))

    @task
    def total(counts):
        return sum(counts)

    total(count_primes.expand(below=[100, 1000]))


ipu_taskflow()
