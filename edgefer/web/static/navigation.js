// Client-side navigation. A new document could be muted or be the browser's error page, and so play no alarm.

import { parseHtml } from "./refresh.js";

const PAGE_TIMEOUT_MS = 30000;
let latestRequestId = 0;

async function loadPage(url, onLoad, { fetchOptions = {}, replacesHistory = false } = {}) {
  const requestId = ++latestRequestId;
  let response;
  let page;
  try {
    response = await fetch(url, { ...fetchOptions, signal: AbortSignal.timeout(PAGE_TIMEOUT_MS) });
    page = await parseHtml(response);
  } catch {
    page = null;
  }
  if (requestId !== latestRequestId) return;
  const isHubPage = Boolean(page?.getElementById("notices"));
  document.getElementById("load-failed").hidden = isHubPage;
  if (!isHubPage) return;
  for (const selector of ["nav", "main"]) document.querySelector(selector).replaceWith(page.querySelector(selector));
  document.title = page.title;
  const isPostResponse = fetchOptions.method === "POST" && !response.redirected;
  if (!isPostResponse && response.url !== location.href) {
    if (replacesHistory) history.replaceState(null, "", response.url);
    else history.pushState(null, "", response.url);
  }
  scrollTo(0, 0);
  document.querySelector("[autofocus]")?.focus();
  onLoad(new URL(url, location.href).pathname);
}

// Intercepts links, forms and history traversal. Calls `onLoad` with the requested path after each page load.
export function initNavigation(onLoad) {
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[href]");
    if (!link || link.origin !== location.origin || link.hasAttribute("download")) return;
    if (event.ctrlKey || event.metaKey || event.shiftKey) return; // Opens a new tab or window.
    event.preventDefault();
    loadPage(link.href, onLoad);
  });
  document.addEventListener("submit", (event) => {
    if (event.defaultPrevented) return;
    event.preventDefault();
    const url = new URL(event.target.action);
    const fields = new URLSearchParams(new FormData(event.target));
    if (event.target.method === "post") {
      loadPage(url, onLoad, { fetchOptions: { method: "POST", body: fields } });
    } else {
      url.search = fields;
      loadPage(url, onLoad);
    }
  });
  addEventListener("popstate", () => loadPage(location.href, onLoad, { replacesHistory: true }));
}
