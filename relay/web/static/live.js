// Keeps the screen up to date by asking for it again and changing only what differs. Every screen works without this.
"use strict";

const GIVE_UP_AFTER = 15000;
const main = document.querySelector("main");
const liveButton = document.getElementById("live");
let isPaused = false;
let isPressing = false;

const picks = () => [...main.querySelectorAll("input[type=checkbox][name=pick]")];

function holdsSelectedText(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

// What a person is working with stays as it is: a field, or a list with ticks in it.
function isInUse(element) {
  if (element.matches("[data-holds-selection]")) return Boolean(element.querySelector(":checked"));
  return element.matches("input:not([type=hidden]), select");
}

function updateAttributes(element, fresh) {
  for (const name of new Set([...element.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === element.getAttribute(name)) continue;
    if (value === null) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
}

// A form is known by its address, so that a button never turns into another under the focus.
const identity = (node) =>
  node.nodeType === Node.ELEMENT_NODE
    ? `${node.nodeName} ${node.getAttribute("id")} ${node.getAttribute("action")}`
    : node.nodeName;

function update(node, fresh) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
    return;
  }
  if (isInUse(node) || node.isEqualNode(fresh)) return;
  updateAttributes(node, fresh);
  const unmatched = new Map();
  for (const child of node.childNodes) {
    if (!unmatched.has(identity(child))) unmatched.set(identity(child), []);
    unmatched.get(identity(child)).push(child);
  }
  const children = [...fresh.childNodes].map((wanted) => {
    const kept = unmatched.get(identity(wanted))?.shift();
    if (kept) update(kept, wanted);
    return kept ?? wanted;
  });
  for (const gone of [...unmatched.values()].flat()) gone.remove();
  // Moving an element would take the focus from it, so the others are put in place around the one that has it.
  const anchor = children.findIndex((child) => child.parentNode === node && child.contains(document.activeElement));
  if (children.every((child, place) => child === node.childNodes[place])) return;
  if (anchor < 0) {
    children.forEach((child, place) => child === node.childNodes[place] || node.insertBefore(child, node.childNodes[place]));
  } else {
    children[anchor].before(...children.slice(0, anchor));
    children[anchor].after(...children.slice(anchor + 1));
  }
}

const mustWait = () => isPaused || isPressing || document.hidden || holdsSelectedText(main);

async function refresh() {
  const response = await fetch(location.href, {
    headers: { "Relay-Refresh": "1" },
    signal: AbortSignal.timeout(GIVE_UP_AFTER),
  });
  if (response.status === 401) return location.reload();
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  const freshMain = fresh.querySelector("main[data-refresh]");
  if (!freshMain) throw new Error("another server has answered");
  if (mustWait()) return;
  const notice = freshMain.querySelector("[data-no-answer]");
  main.querySelector("[data-no-answer].added")?.remove();
  if (notice && !main.querySelector("[data-no-answer]")) {
    // While the database is away, the screen stays, with whatever is typed or ticked in it.
    notice.classList.add("added");
    main.prepend(notice);
    return;
  }
  if (picks().some((pick) => pick.checked) && !freshMain.querySelector("[data-holds-selection]")) return;
  update(main, freshMain);
  document.title = fresh.title;
  showState();
  followOn();
}

// A search that was asked to go further does so until it finds something.
function followOn() {
  const onward = main.querySelector("a[data-follow]");
  if (onward) location.replace(onward.href);
}

async function keepLive() {
  while (main.dataset.refresh) {
    await new Promise((resolve) => setTimeout(resolve, Number(main.dataset.refresh)));
    if (mustWait()) continue;
    const hasFailed = await refresh().then(() => false, () => true);
    document.getElementById("offline").hidden = !hasFailed;
  }
}

function showState() {
  const all = picks();
  const count = all.filter((pick) => pick.checked).length;
  for (const button of main.querySelectorAll("[data-needs-selection]")) button.disabled = !count;
  if (all.length) {
    const line = document.getElementById("picked");
    line.textContent = count ? `${count} selected. The list stands still meanwhile.` : line.dataset.otherwise;
    Object.assign(document.getElementById("pick-all"), {
      checked: count === all.length,
      indeterminate: count > 0 && count < all.length,
    });
  }
  showWhetherLive();
}

function showWhetherLive() {
  if (!liveButton) return;
  const standsStill = isPaused || holdsSelectedText(main);
  liveButton.hidden = !main.dataset.refresh;
  liveButton.firstChild.nodeValue = standsStill ? "Paused" : "Live";
  liveButton.classList.toggle("paused", standsStill);
}

main.addEventListener("change", ({ target }) => {
  if (target.id === "pick-all") for (const pick of picks()) pick.checked = target.checked;
  showState();
});

// An address that is shared should hold only what was asked for.
main.addEventListener("submit", (event) => {
  const { target } = event;
  if (target.getAttribute("role") !== "search") return;
  event.preventDefault();
  const formData = new FormData(target);
  // A field cannot hold a line break, or say that its * is no glob. So one that is not edited keeps its meaning.
  const asked = new URLSearchParams(location.search);
  for (const field of target.querySelectorAll("input")) {
    if (field.value !== asked.get(field.name)?.replace(/[\r\n]/g, "")) continue;
    formData.set(field.name, asked.get(field.name));
    if (field.name === "queue") formData.set("exact", asked.get("exact") ?? "");
  }
  location.assign(`${target.action}?${new URLSearchParams([...formData].filter(([, value]) => value))}`);
});

document.addEventListener("keydown", (event) => {
  const field = main.querySelector("[role=search] input");
  if (event.key === "/" && field && !event.target.matches("input:not([type=checkbox]), select")) {
    event.preventDefault();
    field.focus();
  }
});

liveButton?.addEventListener("click", () => {
  isPaused = !isPaused;
  showState();
});
addEventListener("pointerdown", (event) => (isPressing = event.button === 0 && !event.target.closest("select")));
for (const name of ["pointerup", "pointercancel", "blur"]) addEventListener(name, () => (isPressing = false));
document.addEventListener("selectionchange", showWhetherLive);
addEventListener("pageshow", showState);

showState();
keepLive();
followOn();
