"""Cutting the traceback of an error in a body down to the user's frames. A post-mortem debugger starts in the last."""

from types import TracebackType

from tilax.errors import InternalError, is_user_code


def users_traceback(error: BaseException) -> TracebackType | None:
    if isinstance(error, InternalError):
        return error.__traceback__
    # An error that explains one of JAX's has left the user's frames with that one.
    sources = [error, error.__context__] if error.__suppress_context__ else [error]
    entries = next(filter(None, map(_users_entries, sources)), None)
    if entries is None:
        return error.__traceback__
    cut = None
    for entry in reversed(entries):
        cut = TracebackType(cut, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return cut


def _users_entries(error: BaseException | None) -> list[TracebackType]:
    found, entry = [], error.__traceback__ if error else None
    while entry:
        if is_user_code(entry.tb_frame.f_code):
            found.append(entry)
        entry = entry.tb_next
    return found
