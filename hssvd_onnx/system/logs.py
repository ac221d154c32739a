"""Going on after an expected error, with a line in the log that says what happened."""

import logging
from types import TracebackType

from hssvd_onnx.errors import one_line


class Tolerating:
    """Like `contextlib.suppress`, but the error is logged after `consequence`, a clause that says what is lost."""

    def __init__(self, logger: logging.Logger, consequence: str, *errors: type[Exception]) -> None:
        self._logger, self._consequence, self._errors = logger, consequence, errors

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> bool:
        if not isinstance(error, self._errors):
            return False
        self._logger.info("%s: %s", self._consequence, one_line(error))
        return True
