// A circular slider. Its value is in degrees, counter-clockwise from the top, in (-180, 180].

// The knob starts at the top, where clockwise is to the right.
const DEGREES_BY_KEY = { ArrowUp: 5, ArrowLeft: 5, ArrowDown: -5, ArrowRight: -5, PageUp: 45, PageDown: -45 };

export class Dial {
  value = 0;

  constructor(element, knob, onChange) {
    Object.assign(this, { element, knob, onChange });
    const trackPointer = (event) => {
      const box = element.getBoundingClientRect();
      const [left, up] = [box.left + box.width / 2 - event.clientX, box.top + box.height / 2 - event.clientY];
      this.setValue((Math.atan2(left, up) * 180) / Math.PI);
    };
    element.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      element.setPointerCapture(event.pointerId);
      trackPointer(event);
    });
    element.addEventListener(
      "pointermove",
      (event) => element.hasPointerCapture(event.pointerId) && trackPointer(event),
    );
    // Otherwise Chromium treats a fast drag as a fling, despite touch-action, and ignores the next tap.
    element.addEventListener("touchmove", (event) => event.preventDefault(), { passive: false });
    element.addEventListener("keydown", (event) => {
      if (!(event.key in DEGREES_BY_KEY) && event.key !== "Home") return;
      event.preventDefault();
      this.setValue(event.key === "Home" ? 0 : this.value + DEGREES_BY_KEY[event.key]);
    });
  }

  setValue(degrees) {
    this.value = 180 - ((900 - Math.round(degrees)) % 360);
    this.element.setAttribute("aria-valuenow", this.value);
    this.knob.setAttribute("transform", `rotate(${-this.value})`);
    this.onChange();
  }
}
