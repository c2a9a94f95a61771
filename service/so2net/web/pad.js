// The drawing area. Its contents are strokes, a filled shape or a file, with an undo history.

import { fitRotation } from "./geometry.js";

const MAX_UNDO_STEPS = 50;
const FOREGROUND_COLOR = "#1b2230";
const MIN_DRAG_DISTANCE = 12; // In CSS pixels. Anything shorter is a click, which must not replace a file.

export class Pad {
  #context;
  // Each entry may have `strokes` and `shape` (SVG paths), `base` (an earlier entry and its transform), or `file` and
  // `preview`.
  #history = [{}];
  #gesture = null; // { start: the pointerdown event, isDrawing }

  // onChange(isReplaced): isReplaced is false if a stroke was only added or extended.
  constructor(canvas, onChange) {
    Object.assign(this, { canvas, onChange });
    this.#context = canvas.getContext("2d");
    Object.assign(this.#context, { lineWidth: 24, lineCap: "round", lineJoin: "round", strokeStyle: FOREGROUND_COLOR });
    this.#render();
    canvas.addEventListener("pointerdown", (event) => this.#beginGesture(event));
    canvas.addEventListener("pointermove", (event) => this.#continueGesture(event));
    canvas.addEventListener("lostpointercapture", (event) => this.#endGesture(event));
    // Otherwise Chromium treats a fast stroke as a fling, despite touch-action, and ignores the next tap.
    canvas.addEventListener("touchmove", (event) => this.#gesture && event.preventDefault(), { passive: false });
  }

  get #contents() {
    return this.#history.at(-1);
  }

  get isEmpty() {
    return !(this.#contents.strokes || this.#contents.shape || this.#contents.base || this.#contents.file);
  }

  get hasFile() {
    return Boolean(this.#contents.file);
  }

  get canUndo() {
    return this.#history.length > 1;
  }

  // The current file, if the browser could not decode it.
  get undecodedFile() {
    return this.#contents.preview ? null : this.#contents.file;
  }

  #beginGesture(event) {
    const isScrolling = this.#contents.preview && event.pointerType !== "mouse";
    if (event.button !== 0 || this.#gesture || isScrolling) return;
    this.#gesture = { start: event, isDrawing: false };
    this.canvas.setPointerCapture(event.pointerId);
    this.#continueGesture(event);
  }

  #continueGesture(event) {
    if (event.pointerId !== this.#gesture?.start.pointerId) return;
    const { start, isDrawing } = this.#gesture;
    const isReplaced = this.hasFile;
    const distance = Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY);
    if (isReplaced && distance < MIN_DRAG_DISTANCE) return;
    if (!isDrawing) this.#beginStroke(start);
    const { strokes } = this.#contents;
    strokes.push(`${strokes.pop()}L${this.#getPoint(event)}`);
    this.#commitChange(isReplaced);
  }

  #endGesture(event) {
    if (event.pointerId === this.#gesture?.start.pointerId) this.#gesture = null;
  }

  #beginStroke(event) {
    const { strokes = [], shape, base } = this.#contents;
    this.#gesture.isDrawing = true;
    // A canvas skips zero-length segments, so a click needs a short one to leave a dot.
    this.#pushHistory({ base, shape, strokes: [...strokes, `M${this.#getPoint(event)}h0.1`] });
  }

  #getPoint(event) {
    const box = this.canvas.getBoundingClientRect();
    return [event.clientX - box.left, event.clientY - box.top].map((value) => (value * this.canvas.width) / box.width);
  }

  #pushHistory(contents) {
    this.#history = [...this.#history.slice(-MAX_UNDO_STEPS), contents];
  }

  #commitChange(isReplaced) {
    this.#render();
    this.onChange(isReplaced);
  }

  #render() {
    const { preview } = this.#contents;
    const size = this.canvas.width;
    this.#context.fillStyle = "#fff";
    this.#context.fillRect(0, 0, size, size);
    this.#context.fillStyle = FOREGROUND_COLOR;
    if (preview) this.#context.drawImage(preview, (size - preview.width) / 2, (size - preview.height) / 2);
    this.#renderDrawing(this.#contents);
    this.canvas.classList.toggle("photo", Boolean(preview));
  }

  #renderDrawing({ base, shape, strokes = [] }) {
    if (base) {
      const { a, b, c, d, e, f } = base.transform;
      this.#context.save();
      this.#context.transform(a, b, c, d, e, f);
      // A stroke can extend past the pad's edge, and that part must stay hidden.
      this.#context.clip(new Path2D(`M0 0H${this.canvas.width}V${this.canvas.height}H0Z`));
      this.#renderDrawing(base.contents);
      this.#context.restore();
    }
    if (shape) this.#context.fill(new Path2D(shape), "evenodd");
    for (const path of strokes) this.#context.stroke(new Path2D(path));
  }

  // Rotates counter-clockwise. The result is still a drawing, so strokes can be added to it.
  rotateDrawing(degrees) {
    const pixels = this.#context.getImageData(0, 0, this.canvas.width, this.canvas.height);
    this.replaceContents({ base: { contents: this.#contents, transform: fitRotation(pixels, degrees) } });
  }

  replaceContents(contents) {
    this.#gesture = null;
    this.#pushHistory(contents);
    this.#commitChange(true);
  }

  undo() {
    this.#gesture = null;
    if (this.canUndo) this.#history.pop();
    this.#commitChange(true);
  }

  // The original file is uploaded. The canvas only shows a preview.
  async openFile(file) {
    this.replaceContents({ file, preview: await decodeImage(file, this.canvas.width) });
  }

  // Previews a converted copy of a file that the browser could not decode.
  async setPreview(copy) {
    const contents = this.#contents;
    contents.preview = await decodeImage(copy, this.canvas.width);
    this.#render();
  }

  async getBlob() {
    return this.#contents.file ?? new Promise((resolve) => this.canvas.toBlob(resolve));
  }
}

// Returns a bitmap whose longer side is `size` pixels, or null if `file` is null or cannot be decoded.
export async function decodeImage(file, size) {
  const original = file && (await createImageBitmap(file).catch(() => null));
  if (!original) return null;
  const scaleLength = (length) => Math.max(Math.round((length * size) / Math.max(original.width, original.height)), 1);
  return createImageBitmap(original, {
    resizeWidth: scaleLength(original.width),
    resizeHeight: scaleLength(original.height),
    resizeQuality: "high",
  });
}
