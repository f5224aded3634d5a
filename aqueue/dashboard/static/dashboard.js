// Pages are whole without this. It keeps them fresh, and adds the keys.

const main = document.querySelector("main");
const live = document.getElementById("live");
const stale = document.getElementById("stale");

// Refreshing

/** Make `shown` equal to `fresh` by changing only what differs, so focus and typing survive. */
function morph(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    shown.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of shown.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  // A row is matched by its id, so a focused button never comes to stand for another row.
  const kind = (node) => `${node.nodeName}#${node.id ?? ""}`;
  const spare = Map.groupBy(shown.childNodes, kind);
  const pairs = [...fresh.childNodes].map((node) => [spare.get(kind(node))?.shift(), node]);
  for (const node of [...spare.values()].flat()) node.remove();
  let next = shown.firstChild;
  for (const [kept, node] of pairs) {
    if (kept) morph(kept, node);
    if (kept && kept === next) next = next.nextSibling;
    else shown.insertBefore(kept ?? node, next);
  }
}

function say(problem) {
  stale.hidden = !problem;
  const text = problem ? `Not up to date: ${problem}` : "";
  if (stale.textContent !== text) stale.textContent = text;
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(60_000) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.querySelector("main[data-refresh]");
  if (!fresh) return say("the dashboard refused. Reload to sign in again.");
  if (!response.ok && !main.querySelector("#problem")) {
    return say(page.getElementById("reason").textContent);
  }
  say(null);
  if (isSelecting() || main.querySelector("[aria-busy]")) return;
  const focused = document.activeElement;
  morph(main, fresh);
  document.title = page.title;
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
}

const isSelecting = () => !getSelection().isCollapsed && main.contains(getSelection().anchorNode);
const isLive = () => live.getAttribute("aria-pressed") === "true";

async function keepFresh() {
  live.hidden = false;
  while (Number(main.dataset.refresh)) {
    const seconds = Number(main.dataset.refresh);
    await new Promise((resolve) => setTimeout(resolve, 1000 * (stale.hidden ? seconds : 3)));
    const isLoading = seconds < 1;
    if (!document.hidden && (isLive() || isLoading)) {
      await refresh().catch(() => say("the dashboard doesn't answer."));
    }
  }
}

live.addEventListener("click", () => {
  live.setAttribute("aria-pressed", !isLive());
  live.textContent = isLive() ? "Live" : "Still";
});

if (Number(main.dataset.refresh)) keepFresh();

// A notice is for once, not for each reload.
const address = new URL(location.href);
if (address.searchParams.has("done")) {
  for (const name of ["done", "n"]) address.searchParams.delete(name);
  history.replaceState(null, "", address);
}

// Controls

document.getElementById("theme").addEventListener("click", () => {
  const root = document.documentElement;
  root.dataset.theme = getComputedStyle(root).colorScheme === "dark" ? "light" : "dark";
  localStorage.setItem("aqueue-theme", root.dataset.theme);
});

document.addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (event.target.hasAttribute("aria-busy")) event.preventDefault();
  event.target.setAttribute("aria-busy", "true");
});

addEventListener("pageshow", () => {
  for (const form of document.forms) form.removeAttribute("aria-busy");
});

document.addEventListener("click", (event) => {
  const menu = document.querySelector(".menu[open]");
  if (menu && !menu.contains(event.target)) menu.open = false;
  if (event.target.closest("[data-back]") && document.referrer && history.length > 1) {
    event.preventDefault();
    history.back();
  }
});

function stepThroughRows(step) {
  const links = [...main.querySelectorAll("[data-row]")];
  const current = links.findIndex((link) => link.closest("tr").contains(document.activeElement));
  links[Math.max(current + step, 0)]?.focus();
}

function escape() {
  const menu = document.querySelector(".menu[open]");
  if (menu) menu.open = false;
  else main.querySelector("[data-back]")?.click();
}

const keys = {
  "/": () => document.getElementById("search").focus(),
  j: () => stepThroughRows(1),
  k: () => stepThroughRows(-1),
  Escape: escape,
};
document.querySelectorAll(".top > nav a").forEach((link, index) => {
  keys[index + 1] = () => link.click();
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, select")) {
    if (event.key === "Escape") event.target.blur();
  } else if (Object.hasOwn(keys, event.key)) {
    event.preventDefault();
    keys[event.key]();
  }
});
