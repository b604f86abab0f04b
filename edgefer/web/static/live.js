// Entry point of a robot's live page.

import { fetchResource, refreshElements, startPolling } from "./refresh.js";

const STATUS_INTERVAL_MS = 1000;
const IMAGE_INTERVAL_MS = 150;

// An empty response means that there is no current frame.
async function refreshImage(image) {
  const response = await fetchResource(image.dataset.source);
  const blob = await response.blob();
  URL.revokeObjectURL(image.src);
  if (blob.size) image.src = URL.createObjectURL(blob);
  else image.removeAttribute("src");
}

startPolling(() => refreshElements("/"), STATUS_INTERVAL_MS);
for (const image of document.querySelectorAll(".live-image")) {
  startPolling(() => refreshImage(image), IMAGE_INTERVAL_MS);
}
