"use strict";
const root = document.documentElement;
const meta = (name) => document.querySelector(`meta[name="${name}"]`)?.content;
const refresh = () => {
  // A page with uncut text can be many megabytes, so only an action refreshes it.
  if (!new URLSearchParams(location.search).has("full")) {
    document.body.dispatchEvent(new Event("refresh"));
  }
};

// This file is not deferred, so that the chosen theme applies before the first paint.
if (localStorage.deltaTheme) root.dataset.theme = localStorage.deltaTheme;

document.addEventListener("click", ({ target }) => {
  if (target.closest("[data-theme-toggle]")) {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const next = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
    root.dataset.theme = localStorage.deltaTheme = next;
  }
  target.closest(".notice")?.remove();
});

document.addEventListener("keydown", ({ key }) => {
  if (key === "Escape") document.querySelector(".notice")?.remove();
});

document.addEventListener("htmx:config:request", ({ detail }) => {
  detail.ctx.request.headers["X-CSRF-Token"] = meta("csrf-token");
});

// After the first click of a double click, another control may be under the pointer.
document.addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest("button:not([data-theme-toggle])")) return;
  event.preventDefault();
  event.stopPropagation();
}, true);

document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.isComposing) return;
  const isRepeatedSubmit = event.repeat && event.target.matches("button, input");
  if (isRepeatedSubmit || event.target.matches("[data-single-line]")) event.preventDefault();
});

function setConnected(isConnected) {
  root.toggleAttribute("data-live", isConnected);
  document.getElementById("offline").hidden = isConnected;
}

// A decision that never reached the server must not look like one that did.
document.addEventListener("htmx:error", ({ detail }) => {
  if (detail.ctx?.request.method === "GET") return setConnected(false);
  if (detail.ctx?.request.method !== "POST") return;
  const notice = Object.assign(document.createElement("p"), { className: "notice bad" });
  notice.textContent = "The server did not answer. Reload to see whether that took effect.";
  document.getElementById("notice").replaceChildren(notice);
});

// A proxy answers for a stopped server, and its error page must not replace ours.
document.addEventListener("htmx:after:request", (event) => {
  const { request, response } = event.detail.ctx;
  if (request.method !== "GET") return;
  if (response.status >= 500) {
    event.preventDefault();
    setConnected(false);
  } else if (changes?.readyState === EventSource.OPEN) setConnected(true);
});

// Mail goes to the agent and key in the filter's fields, whether or not the filter was applied.
function copyFilters() {
  const fields = document.getElementById("filters")?.elements;
  for (const target of document.querySelectorAll("[data-filter]")) {
    const value = fields[target.dataset.filter]?.value;
    if (value === undefined) continue;
    if (target.matches("input")) target.value = value;
    else target.textContent = value.trim() || target.dataset.blank;
  }
}
document.addEventListener("input", copyFilters);
document.addEventListener("submit", copyFilters, true);

document.addEventListener("done", ({ target }) => {
  if (target.matches?.("form[data-clears]")) target.reset();
  if (target.id !== "compose") return;
  const { agent, key } = target.dataset;
  if (target.elements.to.value !== agent || target.elements.key.value !== key) {
    document.getElementById("filters").requestSubmit();
  }
});

// An item that moves under the pointer must not receive the click that was meant for another.
const getPosition = (item) => `${item.offsetLeft} ${item.offsetTop}`;
const listItems = () => [...document.querySelectorAll(".question, .message, .tokens tr[id]")];
let positions = new Map();
document.addEventListener("htmx:before:swap", () => {
  positions = new Map(listItems().map((item) => [item.id, getPosition(item)]));
});
document.addEventListener("htmx:before:settle", () => {
  for (const item of listItems().filter((each) => positions.get(each.id) !== getPosition(each))) {
    item.animate({ opacity: [0.3, 1], pointerEvents: ["none", "none"] }, 700);
  }
});

// A page from the back button holds a form whose idempotency key is spent.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

function signInFromLink() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return false;
  history.replaceState(null, "", location.pathname + location.search);
  const form = document.getElementById("sign-in-link");
  form.elements.token.value = token;
  form.elements.then.value = location.pathname.slice(form.dataset.base.length) + location.search;
  form.submit();
  return true;
}

// A browser allows a host only six connections, so hidden tabs give theirs up.
let changes;
function listen() {
  changes?.close();
  delete root.dataset.live;
  if (document.hidden) return;
  changes = new EventSource(meta("live"));
  changes.addEventListener("change", refresh);
  changes.onopen = () => setConnected(true);
  changes.onerror = () => setConnected(false);
}

addEventListener("hashchange", signInFromLink);
addEventListener("load", () => {
  if (signInFromLink() || !meta("live")) return;
  // htmx would move the focus back there with each update.
  document.querySelector("[autofocus]")?.removeAttribute("autofocus");
  listen();
  document.addEventListener("visibilitychange", listen);
  // Mail and clocks move without a journal entry.
  setInterval(() => {
    if (document.hidden) return;
    if (changes.readyState === EventSource.CLOSED) listen();
    refresh();
  }, 5000);
});
