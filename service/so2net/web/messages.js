// User-visible text for models, predictions and errors.

import { hasKey } from "./service.js";

const INPUT_HINTS = {
  strokes: "Draw one or several, or open a photo of a page.",
  object: "It expects objects that lie apart, on a plain background.",
  centered: "It expects objects that lie apart on a plain background, at the magnification that it was trained at.",
  frame: "It expects one full image, captured like its training images.",
};
const TOLERANCE_DEGREES = 30;
// The service parses any text as CSV or JSON, and those parse errors are meant for API clients.
const NOT_AN_IMAGE_PATTERN = /supported format|format is not supported|CSV|JSON|base64|is empty/;

export const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
export const describeModel = (model) => `${model.description} ${INPUT_HINTS[model.normalization.kind]}`;

function describeOrientation(angle) {
  const degrees = Math.round(Math.abs(((angle + 540) % 360) - 180));
  if (degrees <= TOLERANCE_DEGREES) return "upright";
  return degrees >= 180 - TOLERANCE_DEGREES ? "upside down" : `rotated ${degrees}°`;
}

export const describeAlternatives = ({ label, angle }, pairedLabel) =>
  `${label} ${describeOrientation(angle)}, or ${pairedLabel} ${describeOrientation(angle + 180)}`;

export function describeClassification(prediction) {
  if (prediction.status === "blank") return "Blank: the image has no foreground";
  if (prediction.status === "unfamiliar") return "Unfamiliar: unlike the training data. This is the nearest class";
  return `${formatPercent(prediction.confidence)} confidence`;
}

export function describeDetection({ objects }) {
  const unfamiliarCount = objects.filter((object) => object.status !== "ok").length;
  return `Several objects: ${objects.length} found${unfamiliarCount ? `, of which ${unfamiliarCount} unfamiliar` : ""}`;
}

export function describeError(error) {
  const { status, message, isFromService } = error;
  if (!isFromService) return describeNetworkError(status);
  if (status === 401) return hasKey() ? "The API key is incorrect." : "";
  const isNotImage = NOT_AN_IMAGE_PATTERN.test(message) && !message.includes("[heic]");
  return isNotImage ? "That is not an image. Try a PNG, JPEG or TIFF file." : message;
}

// `status` is a proxy's HTTP status, or undefined if there was no response.
function describeNetworkError(status) {
  if (status === 413)
    return "The image is too large for a proxy in front of the service (HTTP 413). Try a smaller file.";
  if (status < 500) return `The request was rejected with HTTP ${status}. Check the proxy in front of the service.`;
  return "The service is not responding. Retrying…";
}
