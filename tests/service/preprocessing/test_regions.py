"""Segmentation retains every object, and reports its position in the source image's coordinates."""

import numpy as np
import pytest
from scipy import ndimage

from so2net.preprocessing.object.segmentation import find_objects
from so2net.preprocessing.strokes.foreground import segment_strokes
from support.drawing import draw_digit_mask, render_mask

SEGMENTERS = {
    "strokes": lambda image: segment_strokes(image[..., 0], []),
    "object": lambda image: find_objects(image, []),
}


@pytest.mark.parametrize("kind", SEGMENTERS)
def test_regions_map_to_source_coordinates(kind):
    layout = {"7": (0.3, (0.15, 0.3)), "4": (0.5, (0.5, 0.6)), "0": (0.08, (0.9, 0.2))}
    masks = [draw_digit_mask(digit, (1600, 1000), 0.1, *layout[digit], supersampling=1) for digit in layout]
    label_map = SEGMENTERS[kind](np.asarray(render_mask(sum(masks))))
    regions = [label_map.extract_region(np.array([index])) for index in label_map.boxes[:, 0].argsort()]
    assert len(regions) == len(masks)
    for region, mask in zip(regions, masks, strict=True):
        ((rows, columns),) = ndimage.find_objects((mask > 0).astype(int))
        assert region.get_box(1000, 1600) == pytest.approx((columns.start, rows.start, columns.stop, rows.stop), abs=12)
        centroid = region.measure_centroid_and_radius(1000, 1600)[:2]
        assert centroid == pytest.approx(ndimage.center_of_mass(mask)[::-1], abs=2)
