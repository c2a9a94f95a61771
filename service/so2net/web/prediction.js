// Fetches the prediction for one image, at any angle of the dial.

import * as messages from "./messages.js";
import { decodeImage } from "./pad.js";
import * as service from "./service.js";
import { MAX_BARS, createCountBars, createProbabilityBars } from "./view.js";

// A class is plausible above this probability, with or without the upright prior.
const MIN_PLAUSIBLE_PROBABILITY = 0.25;
const PREVIEW_SIZE = 560;

// `query` names the model, and may have max_tilt.
export async function fetchPrediction(model, query, file) {
  const result = await service.classify({ ...query, include: "input" }, file);
  if (result.status === "several") return new Detection(query, file, await service.detect(query, file));
  return new Classification(model, query, result, await findAmbiguousPair(model, file, result));
}

// Returns the model's 180° class pair, such as 6 and 9, if both classes are plausible. Otherwise false.
async function findAmbiguousPair(model, file, { label, status }) {
  const classPair = model.twins?.map((index) => model.labels[index]) ?? [];
  if (status !== "ok" || !classPair.includes(label)) return false;
  const results = await Promise.all(
    [{}, { max_tilt: 180 }].map((tilt) => service.classify({ model: model.name, ...tilt }, file)),
  );
  const plausibleScores = results.flatMap(({ top }) =>
    top.filter((score) => score.probability > MIN_PLAUSIBLE_PROBABILITY),
  );
  return classPair.every((pairLabel) => plausibleScores.some((score) => score.label === pairLabel)) && classPair;
}

// The dial rotates the preprocessed model input.
class Classification {
  constructor(model, query, unrotated, classPair) {
    Object.assign(this, {
      model,
      query,
      unrotated,
      classPair,
      angle: unrotated.angle,
      imageCount: unrotated.imageCount ?? 1,
    });
  }

  async fetchAtAngle(theta, isHalved) {
    const { model, unrotated, classPair } = this;
    if (unrotated.status === "blank")
      return { summary: messages.describeClassification(unrotated), bars: createProbabilityBars(model.labels, []) };
    let modelInput =
      isHalved && unrotated.input.length === model.sizes[0] ? downsampleRows(unrotated.input) : unrotated.input;
    if (theta) modelInput = await service.rotateRows({ model: model.name, theta }, modelInput);
    // The service weights shape less for drawings than for data set pixels. A margin identifies a drawing.
    const isDrawing = model.normalization.kind === "strokes" && unrotated.adjustments.includes("scaled");
    const [preprocess, requestRows] =
      isDrawing && modelInput.length === model.sizes[0] ? ["auto", addMargin(modelInput)] : ["none", modelInput];
    const query = { ...this.query, top_k: MAX_BARS, preprocess };
    const result = await service.classify(query, requestRows);
    const pairedLabel =
      classPair && classPair.includes(result.label) && classPair.find((label) => label !== result.label);
    const batchNote = this.imageCount > 1 ? `The first of ${this.imageCount} images. ` : "";
    return {
      headline: result.label ?? undefined,
      // An object that could not be segmented stays unfamiliar, whatever the confidence for its preprocessed pixels.
      summary: messages.describeClassification(unrotated.status === "unfamiliar" ? unrotated : result),
      angle: result.angle,
      alternatives: pairedLabel ? messages.describeAlternatives(result, pairedLabel) : "",
      bars: createProbabilityBars(model.labels, result.top),
      note: `${batchNote}Preprocessing: ${unrotated.adjustments.join(", ") || "none"}.`,
      curl: service.formatCurlCommand("classify", query, requestRows),
      modelInput,
    };
  }
}

// The dial rotates the original image, and detection runs again.
class Detection {
  constructor(query, file, unrotated) {
    Object.assign(this, {
      query,
      file,
      unrotated,
      boxes: unrotated,
      angle: unrotated.angle,
      imageCount: unrotated.imageCount ?? 1,
    });
  }

  async fetchAtAngle(theta) {
    const rotationQuery = { model: this.query.model, theta };
    const file = theta ? await service.rotateFile(rotationQuery, this.file) : this.file;
    const detection = theta ? await service.detect(this.query, file) : this.unrotated;
    const fetchPng = () => service.fetchPreview(rotationQuery, this.file);
    return {
      headline: detection.text || String(detection.objects.length),
      summary: messages.describeDetection(detection),
      angle: detection.angle,
      bars: createCountBars(detection.counts),
      curl: service.formatCurlCommand("detect", this.query, file),
      modelInput:
        (await decodeImage(file, PREVIEW_SIZE)) ??
        (this.imageCount > 1 ? null : await decodeImage(await fetchPng(), PREVIEW_SIZE)),
      boxes: detection,
    };
  }
}

function addMargin(rows) {
  const emptyRow = Array(rows.length).fill(0);
  return [emptyRow, ...rows, emptyRow].map((row) => [0, ...row, 0]);
}

function downsampleRows(rows) {
  const averageCells = (...cells) =>
    Array.isArray(cells[0])
      ? cells[0].map((_, channel) => averageCells(...cells.map((cell) => cell[channel])))
      : Math.round(cells.reduce((sum, cell) => sum + cell) / 4);
  const evenIndices = [...Array(rows.length / 2).keys()].map((index) => 2 * index);
  return evenIndices.map((y) =>
    evenIndices.map((x) => averageCells(rows[y][x], rows[y][x + 1], rows[y + 1][x], rows[y + 1][x + 1])),
  );
}
