"""What a forked process runs. It imports no Triton, which reads its environment only once."""

import contextlib
import io
import os


def output_of(script, environment):
    os.environ.update(environment)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(script, {})
    return output.getvalue()
