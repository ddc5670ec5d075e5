"""The figures of a report, at the size that they will have in a paper."""

from attnbench.measure.peaks import Peaks
from attnbench.reports.figures import rates
from attnbench.reports.figures.canvas import Canvas, Plot, house_style
from attnbench.reports.figures.profile import performance_profile
from attnbench.reports.figures.speedups import speedups
from attnbench.reports.figures.stages import stacked_stages
from attnbench.reports.summary import Summary


def draw_figures(summary: Summary, known_peaks: list[Peaks], columns: int = 2) -> list[Plot]:
    """Each figure that these results give something to show."""
    canvas = Canvas(summary, columns)
    if not canvas.timed:
        return []
    with house_style():
        plots = [
            speedups(canvas),
            performance_profile(canvas),
            *(rates.speed_against(canvas, quantity) for quantity in rates.QUANTITIES),
            rates.roofline(canvas, known_peaks),
            stacked_stages(canvas),
        ]
    return [plot for plot in plots if plot]
