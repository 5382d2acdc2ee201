"""The result of simulation-based calibration as text."""

from stangen.analysis.checks.calibration import CalibrationData


class Calibration(CalibrationData):
    """The result of `stangen.calibrate`."""

    def __str__(self) -> str:
        table, count = self.table, len(self.ranks)
        labeled = table.replace({"uniform": {True: "yes", False: "NO"}})
        lines = [labeled.to_string(float_format="{:.2g}".format), ""]
        if self.not_converged:
            lines.append(
                f"{self.not_converged} of {count} fits did not converge; their ranks are included."
            )
        if self.failures:
            lines.append(f"{len(self.failures)} more could not be fitted: {self.failures[0]}")
        if nonuniform := list(table.index[~table["uniform"]]):
            lines.append(
                f"Failed: the ranks of {', '.join(nonuniform)} are not uniform. A mean rank above "
                "0.5 indicates underestimation; coverage below 0.9, intervals that are too narrow."
            )
        elif not self.passed:
            lines.append("Failed: too many fits failed for the others to show calibration.")
        else:
            lines.append(f"Passed: {count} simulations show no sign of miscalibration.")
        return "\n".join(lines)
