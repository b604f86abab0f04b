// The hub's audible alarm. Browsers allow audio only after a user gesture in the current document.

const ALARM_INTERVAL_MS = 6000;
const TONES = [{ delayS: 0, frequency: 880 }, { delayS: 0.25, frequency: 660 }];
const TONE_DURATION_S = 0.2;
const TONE_GAIN = 0.3;
const audioContext = new AudioContext();
let lastAlarmMs = -Infinity;
let pendingResume = null;
let wakeLock = null;

export const isMuted = () => audioContext.state !== "running";

// Plays TONES at most once per ALARM_INTERVAL_MS, or immediately if `hasNewAlert`.
export function playAlarm(hasNewAlert) {
  if (isMuted()) {
    // After an interruption such as a call, resume() needs no gesture. Otherwise it stays pending until one.
    pendingResume ??= audioContext.resume().catch(() => null).then(() => (pendingResume = null));
    return;
  }
  if (!hasNewAlert && performance.now() - lastAlarmMs < ALARM_INTERVAL_MS) return;
  lastAlarmMs = performance.now();
  for (const { delayS, frequency } of TONES) {
    const oscillator = new OscillatorNode(audioContext, { frequency });
    oscillator.connect(new GainNode(audioContext, { gain: TONE_GAIN })).connect(audioContext.destination);
    oscillator.start(audioContext.currentTime + delayS);
    oscillator.stop(audioContext.currentTime + delayS + TONE_DURATION_S);
  }
}

// A suspended tablet runs no script. The Wake Lock API is available over HTTPS and on localhost.
async function acquireWakeLock() {
  if (document.hidden || (wakeLock && !wakeLock.released)) return;
  wakeLock = await navigator.wakeLock?.request("screen").catch(() => null);
}

// Enables audio and the wake lock on any gesture. Calls `onMuteChange` when isMuted() may have changed.
export function initAlarm(onMuteChange) {
  if (navigator.audioSession) navigator.audioSession.type = "playback"; // Safari then ignores the silent switch.
  audioContext.addEventListener("statechange", onMuteChange);
  const handleGesture = () => Promise.allSettled([audioContext.resume(), acquireWakeLock()]);
  for (const eventType of ["click", "keydown", "touchend"]) {
    document.addEventListener(eventType, handleGesture, { capture: true });
  }
  document.addEventListener("visibilitychange", acquireWakeLock);
  acquireWakeLock();
}
