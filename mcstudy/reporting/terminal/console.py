"""Print views on standard output, and notices and progress on standard error. Text is never parsed as markup."""

import contextlib
import io
import sys
import threading
from collections.abc import Iterator
from typing import Any, Protocol

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
lazy from rich import progress

from mcstudy.formatting import escape_control_characters
from mcstudy.kernels.compilation.events import report_compilations
from mcstudy.kernels.compilation.jit import compilation_listener

WIDTH = 100
_MAX_FULL_ERRORS = 3
_MAX_LISTED_ERRORS = 20


class ProgressCallback(Protocol):
    """Updates a progress display."""

    def __call__(self, completed: int, total: int, label: str | None = None) -> None:
        """Show that `completed` of `total` is done. A `label` replaces the text before the bar until the next one."""


_progress_lock = threading.Lock()  # a bar replaces sys.stdout and sys.stderr, so only one thread may show one


def create_console(**options: Any) -> Console:
    """Create a Rich console with `options`, and with markup, emoji codes and highlighting disabled."""
    return Console(markup=False, emoji=False, highlight=False, **options)


def render_text(view: RenderableType) -> str:
    """Render `view` as uncoloured text, `WIDTH` columns wide, with no trailing spaces."""
    buffer = io.StringIO()
    create_console(file=buffer, width=WIDTH, force_jupyter=False, color_system=None).print(view)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def print_view(view: RenderableType) -> None:
    """Print `view` on standard output, in colour if that is a terminal."""
    console = create_console()
    if console.is_terminal:
        console.print(view)
    else:
        print(render_text(view))


def print_notice(message: str) -> None:
    """Print `message` on standard error."""
    print(escape_control_characters(message, allowed_characters="\n"), file=sys.stderr)


def print_run_outcome(stopped_by: str | None, cell_errors: list[str]) -> None:
    """Print the messages in `cell_errors`, abbreviating all but the first few, and any cause of an early stop."""
    for index, message in enumerate(cell_errors[:_MAX_LISTED_ERRORS]):
        print_notice(message if index < _MAX_FULL_ERRORS else message.split(". ")[0] + ".")
    if len(cell_errors) > _MAX_LISTED_ERRORS:
        print_notice(f"... and {len(cell_errors) - _MAX_LISTED_ERRORS:,} more cells; `mcstudy status` counts them.")
    if stopped_by:
        print_notice(f"Stopped early by {stopped_by}. Run the same command to resume from the stored work.")


@contextlib.contextmanager
def _show_notebook_progress() -> Iterator[ProgressCallback]:
    """Display a line of progress. Rich's bar would need ipywidgets, which a notebook may not have."""
    from IPython.display import display  # not a dependency, but present in a notebook

    line = displayed_text = current_label = "Simulating"
    handle = display({"text/plain": line}, raw=True, display_id=True)

    def display_text(text: str) -> None:
        nonlocal displayed_text
        if text != displayed_text:
            displayed_text = text
            handle.update({"text/plain": text}, raw=True)

    def update_progress(completed: int, total: int, label: str | None = None) -> None:
        nonlocal line, current_label
        if label:
            line = current_label = label
        if total:
            percent = 100 * completed // total
            line = f"{current_label} {('█' * (percent // 4)).ljust(25, '░')} {percent}%"
        display_text(line)

    # A notice on standard error would be displayed as a warning.
    with report_compilations(lambda: display_text("Compiling")):
        yield update_progress
    display_text("Done" if line == "Simulating" else line)


@contextlib.contextmanager
def _show_terminal_progress(console: Console) -> Iterator[ProgressCallback]:
    columns = progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn()
    label_column = progress.TextColumn("{task.description}", markup=False)
    with progress.Progress(label_column, *columns, "left", console=console, transient=console.is_terminal) as bar:
        task = bar.add_task("Simulating", total=None)

        def update_progress(completed: int, total: int, label: str | None = None) -> None:
            if label and label != bar.tasks[0].description and not console.is_terminal:
                console.print(label)  # in a log file, the bar is drawn only at the end
            if label:
                bar.reset(task, description=label)
            bar.update(task, completed=completed, total=total or None)

        yield update_progress


@contextlib.contextmanager
def show_progress(enabled: bool | None) -> Iterator[ProgressCallback]:
    """Show a progress bar, and yield a function of (completed, total) that updates it.

    If `enabled` is None, the bar is shown only on a terminal or in a notebook. False also hides compilation notices.
    """
    console = create_console(stderr=True)
    compilation_listener.enabled = enabled is not False and not console.is_jupyter
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, compilation_listener, "enabled", False)
        if enabled is not False and console.is_jupyter:
            yield stack.enter_context(_show_notebook_progress())
        elif enabled is not False and (enabled or console.is_terminal) and _progress_lock.acquire(blocking=False):
            stack.callback(_progress_lock.release)
            yield stack.enter_context(_show_terminal_progress(console))
        else:
            yield lambda completed, total, label=None: None


def create_table(padding: int = 1) -> Table:
    """Create an empty table with a rule under its header, and `padding` extra spaces between columns."""
    return Table(box=box.SIMPLE_HEAD, padding=(0, padding, 0, 0), pad_edge=False, show_edge=False)
