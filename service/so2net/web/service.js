// Requests to the service. Paths are relative, so the page also works behind a prefix.

const TIMEOUT_MS = 10_000;
const MIN_UPLOAD_BYTES_PER_MS = 100;

// `serviceMessage` is undefined if the response is not the service's own, such as a proxy's HTML error page.
export class HttpError extends Error {
  constructor(status, serviceMessage) {
    super(serviceMessage);
    this.status = status;
    this.isFromService = typeof serviceMessage === "string";
  }
}

let abortController = new AbortController();

// In-flight requests fail with an AbortError.
export function abortRequests() {
  abortController.abort();
  abortController = new AbortController();
}

const getKey = () => sessionStorage.getItem("so2net-key");
export const hasKey = () => Boolean(getKey());

// A header can only hold bytes, so the key is stored as UTF-8.
export function setKey(key) {
  sessionStorage.setItem("so2net-key", String.fromCharCode(...new TextEncoder().encode(key)));
}

async function sendRequest(path, { headers = {}, ...options } = {}) {
  const timeout = AbortSignal.timeout(TIMEOUT_MS + Math.round((options.body?.size ?? 0) / MIN_UPLOAD_BYTES_PER_MS));
  if (getKey()) headers.Authorization = `Bearer ${getKey()}`;
  const response = await fetch(path, {
    ...options,
    headers,
    signal: AbortSignal.any([abortController.signal, timeout]),
  });
  if (!response.ok) throw new HttpError(response.status, parseErrorMessage(await response.text()));
  return response;
}

function parseErrorMessage(body) {
  try {
    return JSON.parse(body).error;
  } catch {
    return undefined;
  }
}

// `image` is a Blob, or rows of pixels.
function postImage(route, query, image, headers) {
  const body = image instanceof Blob ? image : JSON.stringify({ image });
  return sendRequest(`${route}?${new URLSearchParams(query)}`, { method: "POST", body, headers });
}

// For a file with several images, returns the first prediction and `imageCount`.
async function fetchFirstPrediction(route, query, image) {
  const result = await (await postImage(route, query, image)).json();
  return result.predictions ? { ...result.predictions[0], imageCount: result.predictions.length } : result;
}

const fetchModelFile = async (model, path) => (await sendRequest(`models/${encodeURIComponent(model)}/${path}`)).blob();

export const fetchModels = async () => (await sendRequest("models")).json();
export const fetchBasis = (model) => fetchModelFile(model, "basis.png");
export const fetchExample = (model, index) => fetchModelFile(model, `examples/${index}`);
export const classify = (query, image) => fetchFirstPrediction("classify", query, image);
export const detect = (query, image) => fetchFirstPrediction("detect", query, image);
export const rotateRows = async (query, rows) => (await (await postImage("rotate", query, rows)).json()).image;
export const rotateFile = async (query, file, type = "*/*") =>
  (await postImage("rotate", query, file, { Accept: type })).blob();

// Returns a PNG for display, or null if a PNG cannot represent `file`.
export async function fetchPreview(query, file) {
  try {
    return await rotateFile(query, file, "image/png");
  } catch (error) {
    if (error.status === 406) return null;
    throw error;
  }
}

// URLSearchParams escapes quotes, so a model's name cannot break the shell quoting.
export function formatCurlCommand(route, query, image) {
  const url = new URL(`${route}?${new URLSearchParams(query)}`, location).href.replaceAll("'", "%27");
  const authorization = getKey() ? ' -H "Authorization: Bearer $SO2NET_API_KEY"' : "";
  const body = image instanceof Blob ? "--data-binary @image.png" : `-d '${JSON.stringify({ image })}'`;
  return `curl '${url}'${authorization} ${body}`;
}
