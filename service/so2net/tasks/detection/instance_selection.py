"""Merges and splits connected components into objects, using the classifier to score the alternatives."""

import functools
import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from so2net.preprocessing.budget import charge_work
from so2net.preprocessing.normalization import normalize_crops
from so2net.tasks.classification.model import ClassificationModel
from so2net.tasks.classification.poses import recognize_images
from so2net.tasks.classification.predictions import Prediction, build_predictions, estimate_inference_work
from so2net.tasks.detection.concavities import propose_cuts
from so2net.tasks.detection.instances import Instance, find_close_pairs, find_nearest_neighbors
from so2net.tasks.detection.segmentation import Segmentation

# The largest gap between the parts of one object, in radii.
MAX_PART_GAP = 0.8
# Merging two parts costs GAP_COST for each radius of their gap, minus MERGE_BONUS.
GAP_COST, MERGE_BONUS = 2, 0.7
# A component below this fraction of a neighbor's mass is a fragment of that neighbor.
MAX_FRAGMENT_MASS = 0.1
# It may be a separate object if it has this radius in pixels, and this fraction of the neighbor's contrast.
MIN_OBJECT_RADIUS, MIN_OBJECT_CONTRAST = 6, 0.6
# Above this score, such a component is an object whatever its shape.
MIN_SMALL_OBJECT_SCORE = -0.2
# A component below this fraction of the upper quartile of the radii is noise.
MAX_NOISE_RADIUS = 0.15
# A model that learned sizes uses these instead: fractions of its minimum training radius, and of the typical radius of
# its smallest class.
MIN_RADIUS_FRACTION, SMALL_CLASS_RADIUS_FRACTION = 0.8, 0.55
# A component is also noise if it is below both of these fractions of the upper quartiles of radius and mass.
MAX_FAINT_RADIUS, MAX_FAINT_MASS = 0.35, 0.02
# Up to MAX_CUTS cuts are tried on an instance. Each needs concavities of MIN_CONCAVITY radians, and a length of at most
# MAX_CUT_LENGTH radii of its smaller part.
MAX_CUTS, MIN_CONCAVITY, MAX_CUT_LENGTH = 6, 0.4, 1.4
# A cut must improve the score by this much.
CUT_COST = 1.2
# It gets CONVEX_BONUS if its concavities are deep and its parts are convex, so that seeds and coins are separated even
# by a model that was not trained on them.
DEEP_CONCAVITY, MIN_CONVEX_SOLIDITY, CONVEX_BONUS = 1.1, 0.94, 2.5
MAX_SPLIT_DEPTH = 11
# The log of the out-of-distribution score relative to OOD_BASELINE is a cost, from 0 up to MAX_OOD_COST.
OOD_BASELINE, MAX_OOD_COST = 0.35, 7
# This many instances are classified to estimate whether the model knows an image's objects.
SAMPLE_SIZE = 4
# Above this fraction of the mass in truncated instances, the image shows a texture or a crowd.
MAX_TRUNCATED_MASS = 0.5
# Small enough that inference does not delay cancellation.
BATCH_SIZE = 64


@dataclass(slots=True)
class Candidate:
    instance: Instance
    prediction: Prediction
    class_id: int
    score: float
    """At most 0. Higher if the instance is more likely to be one object of a known class."""


@dataclass(frozen=True)
class InstanceSelector:
    model: ClassificationModel
    segmentation: Segmentation
    max_tilt: float | None

    def select_instances(self) -> list[Candidate]:
        merged = self._merge_neighbors(self._score_instances(self._instances))
        return [part for candidate in merged for part in self._split_cluster(candidate, MAX_SPLIT_DEPTH)]

    def may_have_familiar_objects(self) -> bool:
        """A fast check, without merging or splitting. A few instances pass, as each may be a cluster of objects."""
        instances = sorted(self._instances, key=lambda instance: -instance.mass)
        truncated_mass = sum(instance.mass * instance.is_truncated() for instance in instances)
        if truncated_mass > MAX_TRUNCATED_MASS * sum(instance.mass for instance in instances):
            return len(instances) < SAMPLE_SIZE and all(instance.count_touched_edges() < 3 for instance in instances)
        if len(instances) < SAMPLE_SIZE:
            return True
        sample = instances[:: len(instances) // (2 * SAMPLE_SIZE) + 1][:SAMPLE_SIZE]
        return any(candidate.prediction["status"] == "ok" for candidate in self._score_instances(sample))

    @functools.cached_property
    def _instances(self) -> list[Instance]:
        """The connected components, with fragments merged into their objects, and without noise."""
        components, hosts = self.segmentation.components, dict[int, int]()
        for *pair, _ in _find_merge_pairs(components):
            part, host = sorted(pair, key=lambda index: components[index].mass)
            if part not in hosts and _is_fragment(components[part], components[host]):
                hosts[part] = part if self._is_small_object(components[part], components[host]) else host
        parents, groups = [hosts.get(index, index) for index in range(len(components))], dict[int, list[Instance]]()
        for index, component in enumerate(components):
            groups.setdefault(_find_root(parents, index), []).append(component)
        merged = [Instance.from_parts(group) if len(group) > 1 else group[0] for group in groups.values()]
        return self._remove_noise(merged) if merged else []

    def _is_small_object(self, instance: Instance, neighbor: Instance) -> bool:
        """A detached spine or tail is thin, ragged or faint. A separate object is compact, or known to the model."""
        is_large_enough = instance.radius > (
            MIN_OBJECT_RADIUS if self._radius_limits is None else self._radius_limits[1]
        )
        if not is_large_enough or instance.region.weights.max() < MIN_OBJECT_CONTRAST * neighbor.region.weights.max():
            return False
        if instance.compute_solidity() > MIN_CONVEX_SOLIDITY and instance.size.imag > instance.size.real / 3:
            return True
        return self._radius_limits is not None and self._score_instances([instance])[0].score > MIN_SMALL_OBJECT_SCORE

    @functools.cached_property
    def _radius_limits(self) -> tuple[float, float] | None:
        """If the model learned sizes in pixels: the maximum radius of noise, and the minimum of a small object."""
        fit = self.model.manifest.normalization.fit
        if not (fit and fit.in_pixels):
            return None
        scale = max(self.segmentation.source.size) / max(self.segmentation.components[0].region.map_shape)
        small_class_radius = fit.small or fit.radii[0]
        noise_radius = max(MIN_RADIUS_FRACTION * fit.radii[0], SMALL_CLASS_RADIUS_FRACTION * small_class_radius)
        return noise_radius / scale, MIN_RADIUS_FRACTION * small_class_radius / scale

    def _remove_noise(self, instances: list[Instance]) -> list[Instance]:
        radius, mass = np.quantile([(instance.radius, instance.mass) for instance in instances], 0.75, axis=0)
        noise_radius, object_radius = self._radius_limits or (MAX_NOISE_RADIUS * radius, math.inf)
        faint_radius, faint_mass = min(MAX_FAINT_RADIUS * radius, object_radius), MAX_FAINT_MASS * mass
        instances = [instance for instance in instances if instance.radius > noise_radius]
        return [instance for instance in instances if instance.radius > faint_radius or instance.mass > faint_mass]

    def _score_instances(self, instances: Sequence[Instance]) -> list[Candidate]:
        candidates, manifest = list[Candidate](), self.model.manifest
        for group in itertools.batched(instances, BATCH_SIZE, strict=False):
            charge_work(1200 + len(group) * (2400 + estimate_inference_work(self.model)))
            crops = map(self.segmentation.crop_instance, group)
            batch = normalize_crops(crops, manifest.size, manifest.normalization, manifest.channels)
            recognition = recognize_images(self.model, batch.images, self.max_tilt, (), batch.sizes)
            ood_scores = recognition.extras.get("unfamiliarity", np.zeros(len(group)))
            ood_costs = np.log(ood_scores.clip(OOD_BASELINE) / OOD_BASELINE).clip(0, MAX_OOD_COST)
            scores = np.log(recognition.probabilities.max(axis=1)) * (ood_scores < 1) - ood_costs
            predictions, class_ids = build_predictions(self.model, batch, recognition, 1)
            candidates += map(Candidate, group, predictions, class_ids, scores.tolist(), strict=True)
        return candidates

    def _merge_neighbors(self, candidates: list[Candidate]) -> list[Candidate]:
        parents = list(range(len(candidates)))
        for *pair, gap in _find_merge_pairs([candidate.instance for candidate in candidates]):
            root, other_root = (_find_root(parents, index) for index in pair)
            first, second = candidates[root], candidates[other_root]
            separate_score = (first.score + second.score) / 2 + GAP_COST * gap - MERGE_BONUS
            # A fragment that is still separate was accepted by `_is_small_object`.
            has_fragment = _is_fragment(first.instance, second.instance) or _is_fragment(
                second.instance, first.instance
            )
            if root == other_root or separate_score >= 0 or has_fragment:
                continue
            [merged] = self._score_instances([Instance.from_parts([first.instance, second.instance])])
            if merged.score > separate_score and merged.prediction["status"] == "ok":
                candidates[root], parents[other_root] = merged, root
        roots = (candidate for index, candidate in enumerate(candidates) if parents[index] == index)
        return [candidate for candidate in roots if candidate.prediction["status"] != "blank"]

    def _split_cluster(self, candidate: Candidate, max_depth: int) -> list[Candidate]:
        """Splits touching objects recursively. Only the first admissible cut is split further."""
        instance = candidate.instance
        if max_depth == 0 or instance.compute_solidity() > 0.95:
            return [candidate]
        best, best_score, may_recurse = [candidate], candidate.score + CUT_COST, True
        cut_count = MAX_CUTS if candidate.score < -CUT_COST else 1
        for cut in itertools.islice(propose_cuts(instance, 0.45 * instance.radius), cut_count):
            halves = [instance.apply_mask(mask) for mask in cut.masks]
            length, concavity = cut.length / min(half.radius for half in halves), min(cut.concavity_angles)
            is_deep = sum(cut.concavity_angles) > 2 * DEEP_CONCAVITY and length < 0.8 * MAX_CUT_LENGTH
            if concavity < MIN_CONCAVITY or length > MAX_CUT_LENGTH or (best_score >= 0 and not is_deep):
                continue
            parts = self._score_instances(halves)
            if may_recurse:
                parts, may_recurse = (
                    [part for half in parts for part in self._split_cluster(half, max_depth - 1)],
                    False,
                )
            has_bonus = is_deep and min(part.instance.compute_solidity() for part in parts) > MIN_CONVEX_SOLIDITY
            score = statistics.fmean(part.score for part in parts) + CONVEX_BONUS * has_bonus
            if score > best_score:
                best, best_score = parts, score
            if best_score > -CUT_COST and len(best) > 1:
                break
        return best


def _find_merge_pairs(instances: list[Instance]) -> list[tuple[int, int, float]]:
    """Returns the indices and the gap of each pair within `MAX_PART_GAP`, closest first.

    Gaps are relative to the geometric mean of both radii, so that a large object does not absorb distant ones.
    """
    if not instances:
        return []
    radii, neighbors = np.array([instance.radius for instance in instances]), find_nearest_neighbors(instances)
    pairs = [
        (first, second, gap / math.sqrt(radii[first] * radii[second]))
        for first, second, gap in find_close_pairs(instances, neighbors, MAX_PART_GAP * radii)
    ]
    return sorted((pair for pair in pairs if pair[2] < MAX_PART_GAP), key=lambda pair: pair[2])


def _is_fragment(instance: Instance, neighbor: Instance) -> bool:
    return instance.mass < MAX_FRAGMENT_MASS * neighbor.mass


def _find_root(parents: list[int], index: int) -> int:
    while parents[index] != index:
        index = parents[index]
    return index
