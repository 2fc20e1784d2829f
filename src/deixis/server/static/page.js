// The page's flow: choosing a photo and a task, and asking the server.
"use strict";

const TASKS = {
  detect: { tab: "Labels", field: "labels", asks: "What to find", verb: "Find", hint: "Separate labels with commas." },
  ground: { tab: "Caption", field: "caption", asks: "A caption", verb: "Find", hint: "Each phrase gets its boxes. Point at one to light them." },
  refer: { tab: "Phrase", field: "text", asks: "Describe one object", verb: "Find", hint: "You get the one box that fits best." },
  ask: { tab: "Question", field: "question", asks: "A question", verb: "Ask", hint: "The boxes are what the answer rests on." },
};
const UNREACHABLE = "The server cannot be reached. Is it still running?";

let model, photo, results, pending;
let task = "detect";
let texts = {}; // what was typed for each task
let token = sessionStorage.getItem("token");

// Talking to the server

async function request(path, options = {}) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { headers, ...options }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error(UNREACHABLE);
  });
  if (response.ok) return response;
  if (response.status === 401) {
    byId("unlock").hidden = false;
    byId("token").focus();
    throw new Error(token ? "That token is wrong." : "");
  }
  const { detail } = await response.json().catch(() => ({}));
  const advice = response.headers.has("Retry-After") ? " Try again in a moment." : "";
  throw new Error((detail ?? `The server answered ${response.status}.`) + advice);
}

function post(path, fields, signal) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  return request(`v1/${path}`, { method: "POST", body, signal });
}

function showError(message) {
  byId("error").textContent = message;
  byId("error").hidden = !message;
}

// Runs one piece of work, with the wait and any fault shown. Newer work cancels it.
async function runWithErrorHandling(work) {
  pending?.abort();
  const own = (pending = new AbortController());
  const start = Date.now();
  const tick = () => {
    const seconds = Math.floor((Date.now() - start) / 1000);
    byId("waited").textContent = seconds > 1 ? `Looking… ${seconds} s` : "Looking…";
  };
  const timer = setInterval(tick, 250);
  tick();
  showError("");
  byId("waiting").hidden = false;
  try {
    await work(own.signal);
  } catch (error) {
    if (!own.signal.aborted) showError(error.message);
  } finally {
    clearInterval(timer);
    if (pending === own) byId("waiting").hidden = true;
  }
}

// The photo

async function getDisplayableImage(file, signal) {
  // Other formats may be unknown to the browser, or turned otherwise than the model sees them.
  const isPlain = ["image/jpeg", "image/png"].includes(file.type);
  const bitmap = isPlain && (await createImageBitmap(file).catch(() => null));
  if (!bitmap) return (await post("preview", { image: file }, signal)).blob();
  bitmap.close();
  return file;
}

async function usePhoto(file, signal) {
  if (file.size > model.limits.body_bytes) {
    throw new Error(`This file is above the limit of ${model.limits.body_bytes / 1e6} MB.`);
  }
  const shown = await getDisplayableImage(file, signal);
  signal.throwIfAborted();
  const image = byId("photo");
  photo = file;
  setResponse(null);
  URL.revokeObjectURL(image.src);
  image.src = URL.createObjectURL(shown);
  await image.decode();
  byId("picture").style.setProperty("--aspect", image.naturalWidth / image.naturalHeight);
  byId("picture").hidden = byId("change").hidden = false;
  byId("drop").hidden = true;
  if (isReady()) await run(signal);
  else byId("text").focus();
}

function choosePhoto(file) {
  if (file && model) runWithErrorHandling((signal) => usePhoto(file, signal));
}

async function useExample(example, signal) {
  const content = await (await request(example.image, { signal })).blob();
  texts = { ...example.prompts };
  showTask();
  await usePhoto(new File([content], example.image.split("/").pop(), { type: content.type }), signal);
}

// The task

const takesNoText = () => task === "detect" && model.classes !== null;
const isReady = () => photo && (takesNoText() || byId("text").value.trim());

// Replies reach below the model's threshold, so that the slider needs no new request.
function getMinScore() {
  if (task === "ask") return model.threshold;
  if (task === "refer") return 0;
  return byId("use-masks").checked ? model.threshold / 2 : Math.min(0.05, model.threshold);
}

async function run(signal) {
  const fields = { image: photo, [TASKS[task].field]: byId("text").value };
  if (task !== "ask") fields.threshold = Math.floor(100 * getMinScore()) / 100;
  if (task !== "ask") fields.masks = byId("use-masks").checked;
  setResponse(null);
  const reply = await (await post(task, fields, signal)).json();
  signal.throwIfAborted();
  setResponse(reply);
}

function showTask() {
  const { asks, verb, hint } = TASKS[task];
  byId("asks").textContent = asks;
  byId("run").textContent = verb;
  byId("mask-toggle").hidden = task === "ask";
  byId("known").hidden = !takesNoText();
  byId("hint").textContent = takesNoText() ? "Separate labels with commas, or leave it empty for the model's own." : hint;
  byId("text").value = texts[task] ?? "";
  byId("text").placeholder = takesNoText() ? "All its own labels" : model.examples[0].prompts[task];
  byId("threshold").min = Math.floor(100 * getMinScore()) / 100;
  byId("threshold").value = model.threshold;
  setResponse(null);
}

function chooseTask(name) {
  task = name;
  showTask();
  runWithErrorHandling(async (signal) => isReady() && run(signal));
}

// The results

function setResponse(reply) {
  Results.clear();
  results = reply && new Results(reply);
  byId("download").disabled = !reply;
  showResults();
}

function showResults() {
  const threshold = byId("threshold").valueAsNumber;
  byId("level").textContent = threshold.toFixed(2);
  results?.show(threshold);
  const count = results?.above(threshold).detections.length;
  const found = count > MOST_SHOWN ? `${count} found, ${MOST_SHOWN} shown` : `${count} found`;
  byId("status").textContent = !results ? "No results yet" : count ? found : "Nothing above the threshold";
}

function download() {
  const text = JSON.stringify(results.above(byId("threshold").valueAsNumber));
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  html("a", { href, download: `${photo.name.replace(/\.[^.]*$/, "")}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10000);
}

// Starting

async function start() {
  model = await (await request("v1/model")).json();
  byId("model").textContent = `${model.name} on ${model.device}`;
  byId("use-masks").checked = model.tasks.includes("segment");
  const offered = Object.keys(TASKS).filter((name) => model.tasks.includes(name));
  byId("tasks").hidden = offered.length < 2;
  byId("tasks").replaceChildren(
    ...offered.map((name) => choice("task", name === task, () => chooseTask(name), TASKS[name].tab)));
  byId("examples").replaceChildren(...model.examples.map((example) =>
    html("button", { type: "button", onclick: () => runWithErrorHandling((signal) => useExample(example, signal)) },
      html("img", { src: example.image, alt: `Example: ${example.about}` }))));
  byId("known").firstChild.textContent = `The ${model.classes?.length} labels of this model`;
  byId("known").lastChild.textContent = model.classes?.join(", ");
  document.querySelector("main").hidden = false;
  if (!byId("unlock").hidden) byId("file").focus();
  byId("unlock").hidden = true;
  showTask();
}

byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  token = byId("token").value.trim().replace(/[^!-~]/g, "?"); // a header takes ASCII only
  sessionStorage.setItem("token", token);
  runWithErrorHandling(start);
};
byId("prompt").onsubmit = (event) => {
  event.preventDefault();
  if (isReady()) runWithErrorHandling(run);
  else showError(photo ? "Type something to look for." : "Choose a photo first, or try an example.");
};
byId("text").oninput = ({ target }) => { texts[task] = target.value; };
byId("file").onchange = ({ target }) => {
  choosePhoto(target.files[0]);
  target.value = ""; // so that the same file can be chosen again
};
byId("change").onclick = () => byId("file").click();
byId("use-masks").onchange = () => {
  byId("threshold").min = Math.floor(100 * getMinScore()) / 100;
  runWithErrorHandling(async (signal) => isReady() && run(signal));
};
byId("threshold").oninput = showResults;
byId("download").onclick = download;
new ResizeObserver(() => results?.placeTags()).observe(byId("picture"));
document.addEventListener("paste", (event) => choosePhoto(event.clipboardData.files[0]));
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
document.addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  if (event.dataTransfer.files.length) choosePhoto(event.dataTransfer.files[0]);
  else showError("Drop an image file. Links are not fetched.");
});
runWithErrorHandling(start);
