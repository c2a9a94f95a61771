// Entry point. Event handlers only record state changes, and `updatePage` fetches the data that is then missing.

import { Dial } from "./dial.js";
import { getExampleDrawings } from "./examples.js";
import * as messages from "./messages.js";
import { Pad, decodeImage } from "./pad.js";
import { fetchPrediction } from "./prediction.js";
import * as service from "./service.js";
import { $, createProbabilityBars, showBoxes, showError, showPrediction } from "./view.js";

const WAITING_NOTICE_DELAY_MS = 600;
const RETRY_DELAY_MS = 2000;
const FILE_EXTENSIONS = { "image/jpeg": "jpg", "application/x-npy": "npy", "application/json": "json" };

let models = null;
let model = null;
let prediction = null; // For the image before the dial's rotation.
let isStale = true;
let isUpdateRequested = false;
let pendingFile = null; // { fetchFile, shouldSave }: a file for the pad, which the next update fetches first.
let nextExampleIndex = 0;
let retryTimer;

const pad = new Pad($("pad"), (isReplaced) => {
  $("hint").hidden = !pad.isEmpty;
  $("undo").disabled = !pad.canUndo;
  $("save").disabled = pad.isEmpty;
  isStale = true;
  if (isReplaced) resetPrediction();
  dial.setValue(0);
});
const dial = new Dial($("dial"), $("knob"), () => {
  $("theta").textContent = `Rotated ${dial.value}°`;
  requestUpdate();
});

function showPlaceholder(summary) {
  showPrediction({ summary, bars: createProbabilityBars(model?.labels ?? [], []) });
  showBoxes($("pad-boxes"));
}

function resetPrediction() {
  service.abortRequests();
  [isStale, pendingFile] = [true, null];
  showPlaceholder(pad.isEmpty ? "No input" : "Classifying…");
}

// One update runs at a time, and the latest change is always the last to be shown.
async function requestUpdate() {
  isUpdateRequested = true;
  if ($("prediction").ariaBusy === "true") return;
  $("prediction").ariaBusy = "true";
  while (isUpdateRequested) {
    isUpdateRequested = false;
    clearTimeout(retryTimer);
    const waitingTimer = setTimeout(
      () => ($("confidence").textContent = "Waiting for the service…"),
      WAITING_NOTICE_DELAY_MS,
    );
    await updatePage().then(() => showError($("error"), ""), handleError);
    clearTimeout(waitingTimer);
  }
  $("prediction").ariaBusy = "false";
}

function handleError(error) {
  isStale = true;
  if (error.name === "AbortError") return;
  const isUnauthorized = error.isFromService && error.status === 401;
  const isModelMissing = error.isFromService && error.status === 404;
  const isClientError = error.status < 500;
  if (isModelMissing) models = null; // The service's model list has changed.
  if (!isClientError || isModelMissing) retryTimer = setTimeout(requestUpdate, RETRY_DELAY_MS);
  else pendingFile = null;
  const message = messages.describeError(error);
  showError($("error"), isUnauthorized ? "" : message);
  showError($("key-error"), isUnauthorized ? message : "");
  if (isUnauthorized) {
    $("unlock").hidden = false;
    $("key").select();
  }
  showPlaceholder(pad.isEmpty ? "No input" : "No prediction");
}

async function updatePage() {
  if (!models) await loadModels();
  if (pendingFile) await loadPendingFile();
  await Promise.all([updatePrediction(), $("basis").src || showBasis()]);
  $("unlock").hidden = true;
}

async function loadPendingFile() {
  const request = pendingFile;
  const file = await request.fetchFile();
  const preview = await decodeImage(file, pad.canvas.width);
  if (request !== pendingFile) return;
  pad.replaceContents({ file, preview });
  if (request.shouldSave) downloadFile(file);
}

async function updatePrediction() {
  if (pad.isEmpty) {
    // An error stays until the service has accepted a request.
    if (!$("error").hidden || !$("unlock").hidden) await service.fetchModels();
    return showPlaceholder("No input");
  }
  if (isStale) {
    isStale = false;
    const query = { model: model.name, ...($("any-angle").checked && model.upright && { max_tilt: 180 }) };
    prediction = await fetchPrediction(model, query, await pad.getBlob());
    if (pad.undecodedFile && prediction.imageCount === 1) {
      await pad.setPreview(await service.fetchPreview({ model: model.name, theta: 0 }, pad.undecodedFile));
    }
  }
  showPrediction(await prediction.fetchAtAngle(dial.value, $("half").checked));
  showBoxes($("pad-boxes"), prediction.boxes);
}

async function showBasis() {
  $("basis").src = URL.createObjectURL(await service.fetchBasis(model.name));
}

async function loadModels() {
  const listing = await service.fetchModels();
  const selectedName = listing.models.some(({ name }) => name === model?.name) ? model.name : listing.default;
  models = listing.models;
  $("model").replaceChildren(...models.map(({ name }) => new Option(name, name, false, name === selectedName)));
  applySelectedModel();
}

function applySelectedModel() {
  model = models[$("model").selectedIndex];
  ["full", "half"].forEach(
    (id, index) => ($(id).nextSibling.textContent = `${model.sizes[index]}×${model.sizes[index]}`),
  );
  $("model-description").textContent = messages.describeModel(model);
  $("example").disabled = !(model.examples || getExampleDrawings(model).length);
  $("example").title = $("example").disabled ? "This model has no examples" : "";
  $("any-angle").disabled = !model.upright;
  URL.revokeObjectURL($("basis").src);
  $("basis").removeAttribute("src");
  [isStale, nextExampleIndex] = [true, 0];
}

function queueFile(fetchFile) {
  pendingFile = { fetchFile, shouldSave: false };
  requestUpdate();
}

function downloadFile(file) {
  const [type, href] = [file.type.split(";")[0], URL.createObjectURL(file)];
  const download = file.name ?? `image.${FILE_EXTENSIONS[type] ?? type.split("/")[1]}`;
  Object.assign(document.createElement("a"), { href, download }).click();
  URL.revokeObjectURL(href);
}

function openFirstFile(files, event) {
  if (!files.length) return;
  event.preventDefault();
  pad.openFile(files[0]);
}

$("clear").onclick = () => pad.replaceContents({});
$("undo").onclick = () => pad.undo();
$("example").onclick = () => {
  const [drawings, index] = [getExampleDrawings(model), nextExampleIndex++];
  if (model.examples) queueFile(() => service.fetchExample(model.name, index % model.examples));
  else pad.replaceContents(drawings[index % drawings.length]);
};
$("open").onclick = () => $("file").click();
$("open-camera").onclick = () => $("camera").click();
$("file").onchange = $("camera").onchange = (event) => {
  openFirstFile([...event.target.files], event);
  event.target.value = "";
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => openFirstFile(event.dataTransfer.files, event);
document.onpaste = (event) => openFirstFile(event.clipboardData.files, event);
$("upright").onclick = () => {
  const theta = -prediction.angle;
  if (!pad.hasFile) pad.rotateDrawing(theta);
  else if (!pendingFile) queueFile(async () => service.rotateFile({ model: model.name, theta }, await pad.getBlob()));
};
$("save").onclick = async () => {
  if (pendingFile) pendingFile.shouldSave = true;
  else downloadFile(await pad.getBlob());
};
$("full").onchange = $("half").onchange = requestUpdate;
$("any-angle").onchange = () => {
  isStale = true;
  requestUpdate();
};
$("model").onchange = () => {
  if (models) applySelectedModel();
  resetPrediction();
  requestUpdate();
};
$("copy").onclick = async () => {
  getSelection().selectAllChildren($("curl"));
  // The Clipboard API is unavailable over plain HTTP, so the fallback is to select the text.
  const outcome = await navigator.clipboard?.writeText($("curl").textContent).then(
    () => "Copied",
    () => null,
  );
  $("copy").textContent = outcome ?? "Selected";
  setTimeout(() => ($("copy").textContent = "Copy"), 2000);
};
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  service.setKey($("key").value.trim());
  requestUpdate();
};
requestUpdate();
