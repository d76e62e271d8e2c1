"""The process that launches one trial. The sweep writes the launcher and the run to its input."""

import os
import pickle
import sys

from paxml_exps import notes
from paxml_exps.api.launching.launcher import OWN_PROCESS
from paxml_exps.errors import ExpsError, StoppedError


def _tell(text: str) -> None:
    print(text, file=sys.stderr)


def main() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # so as not to take a running trial's chips
    launcher, request = pickle.loads(sys.stdin.buffer.read())
    try:
        with notes.listening(lambda text: _tell(f"Note: {text}"), _tell):
            launcher.launch(request, OWN_PROCESS)
    except ExpsError as problem:
        _tell(problem.report)
        sys.exit(problem.exit_status)
    except KeyboardInterrupt:
        sys.exit(StoppedError.exit_status)


if __name__ == "__main__":
    main()
