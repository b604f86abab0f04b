// Polling for server-rendered pages. A failed poll shows the #connection-lost notice.

const REQUEST_TIMEOUT_MS = 4000;
const RETRY_DELAY_MS = 1000;
const failingPolls = new Set();

export const sleep = (durationMs) => new Promise((resolve) => setTimeout(resolve, durationMs));

// Fetches `url`. Throws on a timeout or redirect, and for an HTTP error throws an Error with its `status`.
export async function fetchResource(url) {
  const response = await fetch(url, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS), redirect: "error" });
  if (!response.ok) {
    throw Object.assign(new Error(`${url} returned HTTP ${response.status}`), { status: response.status });
  }
  return response;
}

export const parseHtml = async (response) => new DOMParser().parseFromString(await response.text(), "text/html");

// Replaces elements with those of the same ID that are marked data-fresh in the page at `url`.
export async function refreshElements(url) {
  const page = await parseHtml(await fetchResource(url));
  for (const element of page.querySelectorAll("[data-fresh]")) {
    document.getElementById(element.id)?.replaceWith(element);
  }
}

// Calls `poll` indefinitely, waiting `intervalMs` after a success and RETRY_DELAY_MS after a failure.
export async function startPolling(poll, intervalMs) {
  while (true) {
    try {
      await poll();
      failingPolls.delete(poll);
    } catch {
      failingPolls.add(poll);
    }
    document.getElementById("connection-lost").hidden = failingPolls.size === 0;
    const delayMs = failingPolls.has(poll) ? RETRY_DELAY_MS : intervalMs;
    if (delayMs) await sleep(delayMs); // Browsers throttle even a 0 ms timer in a hidden tab.
  }
}
