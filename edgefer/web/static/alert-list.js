// The dashboard's list of alerts.

const ACKNOWLEDGE_TIMEOUT_MS = 15000;

function updateAlertRow(row, newRow) {
  row.className = newRow.className;
  for (const selector of [".facts", "[name=csrf_token]"]) {
    row.querySelector(selector).replaceWith(newRow.querySelector(selector));
  }
  if (!row.dataset.hasFailed) row.querySelector("button").textContent = newRow.querySelector("button").textContent;
}

// Makes #alerts match `newList`. Rows are updated in place, so that a note being typed keeps its text and focus.
export function updateAlertList(newList) {
  const list = document.getElementById("alerts");
  if (!list) return;
  const focusedElement = document.activeElement;
  const newItems = [...newList.children];
  const newIds = new Set(newItems.map((item) => item.id));
  for (const item of [...list.children]) {
    if (!newIds.has(item.id)) item.remove();
  }
  newItems.forEach((newItem, index) => {
    const existingItem = document.getElementById(newItem.id);
    if (existingItem?.matches(".alert")) updateAlertRow(existingItem, newItem);
    else if (existingItem) existingItem.textContent = newItem.textContent;
    const item = existingItem ?? newItem;
    if (list.children[index] !== item) list.insertBefore(item, list.children[index] ?? null);
  });
  if (focusedElement !== document.activeElement && focusedElement?.isConnected) {
    focusedElement.focus({ preventScroll: true });
  }
}

async function acknowledgeAlert(form) {
  const response = await fetch(form.action, {
    method: "POST",
    body: new FormData(form),
    redirect: "error",
    signal: AbortSignal.timeout(ACKNOWLEDGE_TIMEOUT_MS),
  }).catch(() => null);
  form.parentElement.dataset.hasFailed = response?.ok ? "" : "true";
  if (response?.ok) form.elements.note.value = "";
  else form.querySelector("button").textContent = "Not saved. Try again";
}

// Submits acknowledgements with fetch instead of navigating.
export function initAlertList() {
  document.addEventListener("submit", (event) => {
    if (!event.target.closest(".alert")) return;
    event.preventDefault();
    acknowledgeAlert(event.target);
  }, { capture: true });
  // The second click of a double click could hit the next alert, which has moved into the same position.
  document.addEventListener("click", (event) => {
    if (event.detail > 1 && event.target.matches(".alert button")) event.preventDefault();
  });
}
