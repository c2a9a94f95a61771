"""Formats scores for the command line."""

from so2net.tasks.classification.manifest import ClassificationManifest
from so2net.text import format_count, sanitize_text
from so2net_training.tasks.classification.assessment import Assessment

_MAX_CONFUSIONS, _MAX_MISTAKES = 10, 20


def format_scores(scores: dict[str, float], manifest: ClassificationManifest) -> list[str]:
    if not scores:
        return []
    suffix = "_by_default" if manifest.upright else ""
    lines = [
        f"Accuracy: {scores[f'upright{suffix}']:.1f}%",
        f"Accuracy at random angles{' (max_tilt=180)' * manifest.upright}: {scores['rotated']:.1f}%",
    ]
    if "rotated_coupled" in scores:
        lines.append(f"Accuracy at random angles and half size: {scores['rotated_coupled']:.1f}%")
    if "median_angle_error" in scores:
        lines.append(f"Median angle error: {scores['median_angle_error']:.1f}°")
    lines.append(f"Expected calibration error: {scores['calibration_error']:.1f}%")
    lines.append(f"Labels changed by 90° rotations: {scores['labels_changed_by_quarter_turns']:,.0f}")
    return [f"  {line}" for line in lines]


def format_assessment(assessment: Assessment, manifest: ClassificationManifest) -> str:
    scored_count = assessment["images"] - assessment["unknown"]
    lines = [f"On {format_count(scored_count, 'image')}:", *format_scores(assessment["scores"], manifest)]
    if assessment["unknown"]:
        lines.append(f"Images of unknown classes, counted only in the table below: {assessment['unknown']:,}.")
    lines += [assessment["about_copies"]] if assessment["about_copies"] else []
    lines += ["", " images  precision   recall  unfamiliar  class"]
    for row in assessment["classes"]:
        precision, recall = (
            "-" if percent is None else f"{percent:.1f}%" for percent in (row["precision"], row["recall"])
        )
        name = row["label"] + ("" if row["known"] else " (not a class of this model)")
        lines.append(f"{row['images']:>7,}  {precision:>9}  {recall:>7}  {row['unfamiliar']:>10,}  {name}")
    if mistakes := assessment["mistakes"]:
        lines += ["", "Most frequent confusions:"]
        for pair in assessment["confusions"][:_MAX_CONFUSIONS]:
            lines.append(f"{pair['images']:>7,}  {pair['label']}, predicted as {pair['taken_for'] or 'blank'}")
        lines += ["", "Most confident errors:"]
        for mistake in mistakes[:_MAX_MISTAKES]:
            predicted = mistake["taken_for"] or "blank"
            lines.append(
                f"{mistake['confidence']:>7.0%}  {mistake['file']}: {mistake['label']}, predicted as {predicted}"
            )
        if len(mistakes) > _MAX_MISTAKES:
            lines.append(f"--format json lists all {len(mistakes):,}.")
    return "\n".join(map(sanitize_text, lines))
