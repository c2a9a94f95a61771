// Drawings for the Example button, as SVG paths on the pad. They are filtered by the model's labels.

const DRAWINGS = [
  { label: "7", strokes: ["M170 150H390Q320 270 255 440"] },
  { label: "2", strokes: ["M175 195C185 85 385 85 375 215C368 300 240 370 170 430H405"] },
  {
    label: "4",
    strokes: [
      "M100 170L50 310H190M155 190V390",
      "M220 215C230 150 345 150 340 235C335 290 265 340 220 385H350",
      "M385 180H515Q470 270 435 390",
    ],
  },
  { label: "3", strokes: ["M185 150C290 60 440 200 275 272C460 300 370 500 170 410"] },
  { label: "5", strokes: ["M385 125H215L195 270C430 170 460 510 170 415"] },
  {
    label: "T-shirt/top",
    shape: "M235 90Q280 130 325 90L395 112L452 205L398 232L380 200L386 470H174L180 200L162 232L108 205L165 112Z",
  },
  { label: "Trouser", shape: "M208 70H352L364 200L352 490H302L282 190H278L258 490H208L196 200Z" },
  { label: "Dress", shape: "M238 70Q280 115 322 70L342 78L336 150L326 215L392 490H168L234 215L224 150L218 78Z" },
];

export function getExampleDrawings(model) {
  const getKind = (drawing) => (drawing.strokes ? "strokes" : "object");
  return DRAWINGS.filter(
    (drawing) => getKind(drawing) === model.normalization.kind && model.labels.includes(drawing.label),
  );
}
