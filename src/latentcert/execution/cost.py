"""What an execution study is expected to cost."""

from latentcert.execution.settings import ExecutionProtocol
from latentcert.method.contract import Cost


def execution_cost(protocol: ExecutionProtocol, entities: int, steps: int, modalities: int) -> Cost:
    """`steps` is the length of all the fitting words together. Compilers are taken to train through a table."""
    executor = protocol.executor_updates * (
        5e-4 + 4e-6 * protocol.executor_batch * (protocol.executor_width / 128) ** 2
    )
    compilers = protocol.compiler_updates * 1.2e-2 * (3 * modalities + 1) + 7e-3 * steps * bool(
        protocol.compiler_updates
    )
    return Cost(5.0 + executor + compilers, 8e8 + 300.0 * entities * steps, 2e6 + 40.0 * entities * steps)
