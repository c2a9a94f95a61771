// The transform that sets a drawing upright.

const MARGIN = 16; // In pixels, between a rotated drawing and the pad's edge.

// Returns a DOMMatrix that rotates the foreground of `pixels` (a square ImageData) counter-clockwise about its center.
// It also translates and shrinks the foreground, but only as far as is needed to keep it inside the square.
export function fitRotation(pixels, degrees) {
  const rotation = new DOMMatrix().rotate(-degrees);
  const [original, rotated] = [new DOMMatrix(), rotation].map((matrix) => getForegroundBounds(pixels, matrix));
  const scale = Math.min(1, (pixels.width - 2 * MARGIN) / Math.max(rotated.width, rotated.height));
  const clampCenter = (center, length) => {
    const inset = MARGIN + (scale * length) / 2;
    return Math.min(Math.max(center, inset), pixels.width - inset);
  };
  return new DOMMatrix()
    .translate(clampCenter(original.centerX, rotated.width), clampCenter(original.centerY, rotated.height))
    .scale(scale)
    .translate(-rotated.centerX, -rotated.centerY)
    .multiply(rotation);
}

// The bounding box of the non-white pixels, after the linear part of a DOMMatrix is applied.
function getForegroundBounds({ data, width, height }, { a, b, c, d }) {
  let [left, top, right, bottom] = [Infinity, Infinity, -Infinity, -Infinity];
  for (let row = 0; row < height; row++) {
    for (let column = 0; column < width; column++) {
      if (data[4 * (row * width + column)] === 255) continue;
      const [x, y] = [a * column + c * row, b * column + d * row];
      [left, top, right, bottom] = [Math.min(left, x), Math.min(top, y), Math.max(right, x), Math.max(bottom, y)];
    }
  }
  return { centerX: (left + right) / 2, centerY: (top + bottom) / 2, width: right - left, height: bottom - top };
}
