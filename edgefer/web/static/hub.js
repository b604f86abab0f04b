// Entry point of every hub page. It polls for alerts, and plays the alarm for them and for any failure.

import { initAlarm, isMuted, playAlarm } from "./alarm.js";
import { initAlertList, updateAlertList } from "./alert-list.js";
import { initNavigation } from "./navigation.js";
import { fetchResource, parseHtml, refreshElements, sleep, startPolling } from "./refresh.js";

const HTTP_UNAUTHORIZED = 401;
const SIGNED_OUT_RETRY_MS = 2000;
const ALARM_CHECK_INTERVAL_MS = 1000;
const STATUS_INTERVAL_MS = 2000;
const getElement = (id) => document.getElementById(id);
const hasSession = () => document.querySelector("nav").hasAttribute("data-has-session");
// True from sign-in until an explicit sign-out, so that an expired or revoked session plays the alarm.
let isAlarmEnabled = hasSession();
let navigationCount = 0;

function updateAlarm(hasNewAlert = false) {
  const banner = getElement("banner");
  const soundingCount = Number(banner.dataset.sounding);
  const isDisconnected = !getElement("connection-lost").hidden || !getElement("signed-out").hidden;
  const hasError = isDisconnected || banner.querySelector(".problem");
  getElement("muted").hidden = !(isAlarmEnabled && isMuted());
  document.title = (soundingCount ? `(${soundingCount}) ` : "") + document.title.replace(/^\(\d+\) /, "");
  if (isAlarmEnabled && (soundingCount || hasError)) playAlarm(hasNewAlert);
}

function clearBanner() {
  getElement("banner").replaceChildren();
  Object.assign(getElement("banner").dataset, { revision: "", sounding: 0, newest: 0 });
}

// Long polling needs no timer, which the browser would throttle in a hidden tab.
async function pollAlerts() {
  const navigationCountAtRequest = navigationCount;
  const isStale = () => navigationCountAtRequest !== navigationCount;
  let hasNewAlert = false;
  try {
    const response = await fetchResource(`/api/board/alerts?seen=${getElement("banner").dataset.revision}`);
    const update = await parseHtml(response);
    if (isStale()) return;
    const oldBanner = getElement("banner");
    const newBanner = update.getElementById("banner");
    hasNewAlert = ["sounding", "newest"].some((key) => Number(newBanner.dataset[key]) > Number(oldBanner.dataset[key]));
    if (!newBanner.isEqualNode(oldBanner)) oldBanner.replaceWith(newBanner);
    updateAlertList(update.getElementById("alerts"));
    getElement("signed-out").hidden = true;
    isAlarmEnabled = true;
  } catch (error) {
    if (error.status !== HTTP_UNAUTHORIZED) throw error;
    if (isStale()) return;
    getElement("signed-out").hidden = !isAlarmEnabled;
    clearBanner();
    await sleep(SIGNED_OUT_RETRY_MS);
  } finally {
    updateAlarm(hasNewAlert);
  }
}

// Refreshes the tiles or the fleet table, if the current page has either.
async function pollStatuses() {
  const url = document.querySelector("[data-refresh-url]")?.dataset.refreshUrl;
  try {
    if (url) await refreshElements(url);
  } catch (error) {
    if (error.status !== HTTP_UNAUTHORIZED) throw error; // pollAlerts reports the expired session.
  }
}

function handleNavigation(path) {
  navigationCount += 1;
  isAlarmEnabled = hasSession() || (isAlarmEnabled && path !== "/sign-out");
  if (!isAlarmEnabled) clearBanner();
  const isSignedIn = Boolean(document.querySelector("nav details"));
  if (!isAlarmEnabled || isSignedIn) getElement("signed-out").hidden = true;
  updateAlarm();
}

initAlarm(() => updateAlarm());
initAlertList();
initNavigation(handleNavigation);
setInterval(updateAlarm, ALARM_CHECK_INTERVAL_MS);
startPolling(pollAlerts, 0);
startPolling(pollStatuses, STATUS_INTERVAL_MS);
