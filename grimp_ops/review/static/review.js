// The page's state, its requests and its keyboard commands.
"use strict";

const PAGE_SIZE = 50;
const TOKEN = new URLSearchParams(location.search).get("token");

const state = {
  run: null, // the last response of /groups
  groups: [],
  groupIndex: 0,
  cells: [],
  cellIndex: null, // null selects the whole group
  decisionCount: 0, // of those listed
  skippedIds: new Set(),
  undoStack: [],
  lastTask: Promise.resolve(),
  taskCount: 0,
  isSaving: false,
};

const getGroup = () => state.groups[state.groupIndex];
const getCell = () => (state.cellIndex === null ? null : state.cells[state.cellIndex]);
const getSkipId = (group, cell) => `${group.group_id}/${cell?.row ?? ""}`;
const getRunPath = (path) => `/api/runs/${getElement("run").value}/${path}`;

async function requestJson(path, { query = {}, body } = {}) {
  const parameters = new URLSearchParams(Object.entries(query).filter(([, value]) => value !== ""));
  const headers = { "X-Review-Token": TOKEN, "Content-Type": "application/json" };
  const options = body ? { method: "POST", body: JSON.stringify(body), headers } : { headers };
  const response = await fetch(`${path}?${parameters}`, options).catch(() => {
    throw new Error("The server does not answer. Start `grimp-ops review` again: saved decisions are not lost.");
  });
  if (response.ok) return response.json();
  if (response.status === 403) throw new Error(await response.text());
  const { error } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error ?? `The request failed with status ${response.status}.`), { status: response.status });
}

// Tasks run one at a time, so that each one starts from the state that the previous one rendered.
function queueTask(task) {
  state.taskCount += 1;
  document.body.classList.add("is-busy");
  state.lastTask = state.lastTask
    .then(() => {
      getElement("error").hidden = true;
      return task();
    })
    .catch((error) => {
      getElement("error-text").textContent = error.message;
      getElement("error").hidden = false;
      getElement("error").scrollIntoView({ block: "nearest" });
      if (!state.run) showEmptyState("The ledger could not be loaded", "");
    })
    .finally(() => document.body.classList.toggle("is-busy", --state.taskCount > 0));
}

function showEmptyState(title, text) {
  getElement("empty-title").textContent = title;
  getElement("empty-text").textContent = text;
  getElement("empty").hidden = false;
  getElement("detail").hidden = true;
}

async function loadRuns() {
  const { name, runs } = await requestJson("/api/runs");
  document.title = `${name} · review`;
  getElement("name").textContent = name;
  const options = runs.map((run) => new Option([run.window, run.run_id].filter(Boolean).join(" · "), run.name));
  getElement("run").replaceChildren(...options);
  if (runs.length) return loadGroups({ groupIndex: 0 });
  showEmptyState("There is no run yet", "Run the spec with `grimp-ops run`, and then reload this page.");
}

function requestGroups(offset, limit) {
  const filters = { column: getElement("column").value, action: getElement("action").value };
  return requestJson(getRunPath("groups"), { query: { ...filters, offset, limit } });
}

// Reloads the list. The group `groupId` stays selected if it still has cells, and else the one at `groupIndex`.
async function loadGroups({ groupId, groupIndex = state.groupIndex, cellIndex = null } = {}) {
  const run = (state.run = await requestGroups(0, Math.min(1000, groupIndex + PAGE_SIZE)));
  state.groups = run.groups;
  const pendingCount = Object.values(run.count_by_action).reduce((sum, count) => sum + count, 0);
  getElement("cell-count").textContent = pendingCount.toLocaleString("en");
  getElement("decision-count").textContent = run.decision_count.toLocaleString("en");
  getElement("store").textContent = run.store;
  getElement("sidebar").hidden = !pendingCount;
  renderFilter("column", "All columns", run.count_by_column, String);
  renderFilter("action", "All actions", run.count_by_action, formatCode);
  renderEffect(run);
  renderGroups();
  if (!getElement("decisions-view").hidden) await loadDecisions(0);
  if (!pendingCount) return showEmptyState("Nothing left to review", "Every change and suggestion of this run is decided, or it had none.");
  if (!run.groups.length) return showEmptyState("No cells match these filters", "Choose another column or action.");
  const foundIndex = run.groups.findIndex((group) => group.group_id === groupId);
  await (foundIndex < 0 ? selectGroup(Math.min(groupIndex, run.groups.length - 1)) : selectGroup(foundIndex, cellIndex));
}

async function loadMoreGroups() {
  state.groups.push(...(await requestGroups(state.groups.length, PAGE_SIZE)).groups);
  renderGroups();
  renderSelection();
}

function renderGroups() {
  const items = state.groups.map((group, index) => createGroupItem(group, () => queueTask(() => selectGroup(index))));
  getElement("groups").replaceChildren(...items);
  getElement("more-groups").hidden = state.groups.length >= state.run.group_count;
}

async function selectGroup(index, cellIndex = null) {
  const group = state.groups[index];
  const query = { group_id: group.group_id, limit: Math.min(1000, (cellIndex ?? 0) + PAGE_SIZE) };
  const cells = await requestJson(getRunPath("cells"), { query });
  if (!cells.length) return loadGroups(); // another reviewer has decided on them
  Object.assign(state, { groupIndex: index, cells });
  getElement("title").replaceChildren(`${group.column}: `, ...createPattern(group));
  getElement("subtitle").textContent = `${DESCRIPTION_BY_ACTION[group.action]} Reason: ${formatCode(group.reason)}.`;
  getElement("proposal-heading").textContent = group.is_written ? "Written" : "Suggested";
  getElement("by-value").checked = false;
  getElement("empty").hidden = true;
  getElement("detail").hidden = false;
  renderCells();
  await selectCell(cellIndex === null ? null : Math.min(cellIndex, cells.length - 1));
}

async function loadMoreCells() {
  const query = { group_id: getGroup().group_id, offset: state.cells.length };
  state.cells.push(...(await requestJson(getRunPath("cells"), { query })));
  renderCells();
  renderSelection();
}

function renderCells() {
  const toggleCell = (index) => queueTask(() => selectCell(index === state.cellIndex ? null : index));
  getElement("cells").replaceChildren(...state.cells.map((cell, index) => createCellRow(cell, () => toggleCell(index))));
  getElement("more-cells").hidden = state.cells.length >= getGroup().cell_count;
}

async function selectCell(index) {
  state.cellIndex = index;
  renderSelection();
  const [group, cell] = [getGroup(), state.cells[index ?? 0]];
  const evidence = await requestJson(getRunPath("evidence"), { query: { group_id: group.group_id, row: cell.row } });
  renderEvidence(evidence, group.column, state.run);
}

function listSkippedRows(group) {
  const rows = [...state.skippedIds].filter((id) => id.startsWith(getSkipId(group))).map((id) => id.split("/")[1]);
  return rows.filter(Boolean).map(Number);
}

function renderSelection() {
  const [group, cell, hasKey] = [getGroup(), getCell(), state.run.key.length > 0];
  const markElement = (element, isCurrent, skipId) => {
    element.ariaCurrent = String(isCurrent);
    element.classList.toggle("skipped", state.skippedIds.has(skipId));
  };
  state.groups.forEach((other, index) => markElement(getElement("groups").children[index].firstChild, other === group, getSkipId(other)));
  state.cells.forEach((other, index) => markElement(getElement("cells").children[index], other === cell, getSkipId(group, other)));
  const current = cell ? getElement("cells").children[state.cellIndex] : getElement("groups").children[state.groupIndex];
  current.scrollIntoView({ block: "nearest" });
  const hasOldValue = (cell ?? group).old_value !== null;
  const skippedText = listSkippedRows(group).length ? ", except the skipped" : "";
  const isSingle = cell || group.cell_count === 1;
  const scope = isSingle ? `row ${(cell ?? state.cells[0]).row}` : `all ${formatCount(group.cell_count, "cell")}${skippedText}`;
  const isDecidable = hasKey || hasOldValue;
  getElement("scope").textContent = isDecidable ? `Decide on ${scope}` : "To decide on an empty cell, give the spec a key.";
  getElement("by-value-label").hidden = !hasOldValue;
  getElement("by-value").disabled = !hasKey;
  getElement("by-value").checked ||= !hasKey;
  getElement("accept").disabled = !isDecidable || !(cell ? cell.has_proposal : group.proposal_count);
  getElement("reject").disabled = getElement("edit").disabled = !isDecidable;
}

async function moveSelection(step) {
  if (state.cellIndex === null) {
    if (state.groupIndex + step >= state.groups.length && !getElement("more-groups").hidden) await loadMoreGroups();
    if (state.groups[state.groupIndex + step]) await selectGroup(state.groupIndex + step);
  } else {
    if (state.cellIndex + step >= state.cells.length && !getElement("more-cells").hidden) await loadMoreCells();
    if (state.cells[state.cellIndex + step]) await selectCell(state.cellIndex + step);
  }
}

function pushUndo(message, revert) {
  const selection = { groupId: getGroup()?.group_id, cellIndex: state.cellIndex };
  state.undoStack.push({ message, revert, selection });
  getElement("status").textContent = message;
  getElement("undo").disabled = false;
}

async function undoLast() {
  const entry = state.undoStack.at(-1);
  if (!entry) return;
  try {
    await entry.revert();
  } catch (error) {
    if (error.status !== 409) throw error; // 409: someone else has withdrawn it
  }
  state.undoStack.pop();
  getElement("status").textContent = `Undone: ${entry.message}`;
  getElement("undo").disabled = !state.undoStack.length;
  await loadGroups(entry.selection);
}

async function skipSelection() {
  const id = getSkipId(getGroup(), getCell());
  state.skippedIds.add(id);
  pushUndo(`Skipped ${getCell() ? `row ${getCell().row}` : "a group"}.`, () => state.skippedIds.delete(id));
  renderSelection();
  await moveSelection(1);
}

async function saveDecision(verdict, value = null) {
  const [group, cell] = [getGroup(), getCell()];
  const body = {
    group_id: group.group_id,
    row: cell?.row ?? null,
    skipped_rows: cell ? [] : listSkippedRows(group),
    verdict,
    value,
    is_by_value: getElement("by-value").checked && !getElement("by-value-label").hidden,
    author: getElement("author").value.trim() || null,
  };
  const selection = { groupId: group.group_id, cellIndex: state.cellIndex };
  const saved = await requestJson(getRunPath("decisions"), { body }).catch(async (error) => {
    if (error.status === 409) await loadGroups(selection);
    throw error;
  });
  const verb = { accept: "Accepted", reject: "Rejected", edit: "Edited" }[verdict];
  const revert = () => requestJson(getRunPath("withdrawals"), { body: { decided_at: saved.decided_at } });
  pushUndo(`${verb} ${formatCount(saved.cell_count, "cell")} in ${group.column}.`, revert);
  await loadGroups(selection);
}

// A verdict during another one is dropped, because it would apply to cells that the person has not seen.
function queueVerdict(task) {
  if (state.isSaving) return;
  state.isSaving = true;
  queueTask(() => task().finally(() => (state.isSaving = false)));
}

function openEditor() {
  const [group, cell] = [getGroup(), getCell()];
  const shown = cell ?? (group.is_uniform ? state.cells[0] : {});
  getElement("editor-title").textContent = `True ${group.column} of ${cell ? `row ${cell.row}` : formatCount(group.cell_count, "cell")}`;
  getElement("editor-error").textContent = "";
  getElement("value").value = shown.proposal ?? shown.old_value ?? "";
  getElement("editor").showModal();
  getElement("value").select();
}

async function saveEdit() {
  try {
    await saveDecision("edit", getElement("value").value || null);
  } catch (error) {
    if (error.status === 400) return void (getElement("editor-error").textContent = error.message);
    getElement("editor").close();
    throw error;
  }
  getElement("editor").close();
}

async function loadDecisions(offset) {
  const decisions = state.run ? await requestJson(getRunPath("decisions"), { query: { offset } }) : [];
  const withdrawDecision = async ({ decision_id }) => {
    await requestJson(getRunPath("withdrawals"), { body: { decision_id } });
    getElement("status").textContent = "Withdrew a decision.";
    await loadGroups();
  };
  const rows = decisions.map((decision) => createDecisionRow(decision, () => queueTask(() => withdrawDecision(decision))));
  if (!offset) getElement("decisions").replaceChildren();
  getElement("decisions").append(...rows);
  state.decisionCount = offset + rows.length;
  getElement("no-decisions").hidden = state.decisionCount > 0;
  getElement("decision-table").hidden = !state.decisionCount;
  getElement("more-decisions").hidden = state.decisionCount >= (state.run?.decision_count ?? 0);
}

async function showView(name) {
  for (const other of ["groups", "decisions"]) {
    getElement(`${other}-view`).hidden = other !== name;
    getElement(`tab-${other}`).ariaPressed = String(other === name);
  }
  await (state.run ? loadGroups({ groupId: getGroup()?.group_id }) : loadDecisions(0));
}

const TASK_BY_BUTTON = {
  edit: openEditor,
  skip: skipSelection,
  undo: undoLast,
  retry: loadRuns,
  "more-groups": loadMoreGroups,
  "more-cells": loadMoreCells,
  "more-decisions": () => loadDecisions(state.decisionCount),
  "tab-groups": () => showView("groups"),
  "tab-decisions": () => showView("decisions"),
};
const BUTTON_BY_KEY = { a: "accept", r: "reject", e: "edit", s: "skip", u: "undo" };
const TASK_BY_KEY = {
  arrowdown: () => moveSelection(1),
  arrowup: () => moveSelection(-1),
  j: () => moveSelection(1),
  k: () => moveSelection(-1),
  arrowright: () => selectCell(state.cellIndex ?? 0),
  arrowleft: () => selectCell(null),
};

for (const [id, task] of Object.entries(TASK_BY_BUTTON)) getElement(id).onclick = () => queueTask(task);
for (const id of ["accept", "reject"]) getElement(id).onclick = () => queueVerdict(() => saveDecision(id));
for (const id of ["run", "column", "action"]) {
  getElement(id).onchange = (event) => {
    event.target.blur(); // returns the keys to the review
    queueTask(() => loadGroups({ groupIndex: 0 }));
  };
}
getElement("cancel").onclick = () => getElement("editor").close();
getElement("editor").onclose = () => document.activeElement.blur();
getElement("editor-form").onsubmit = (event) => {
  event.preventDefault();
  queueVerdict(saveEdit);
};
getElement("author").value = localStorage.getItem("author") ?? "";
getElement("author").oninput = (event) => localStorage.setItem("author", event.target.value);

document.onkeydown = (event) => {
  const isTyping = getElement("editor").open || event.target.matches("select, #author");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  const button = BUTTON_BY_KEY[key] && getElement(BUTTON_BY_KEY[key]);
  if (button?.checkVisibility()) {
    if (!event.repeat) button.click();
  } else if (TASK_BY_KEY[key] && getElement("detail").checkVisibility()) {
    if (!event.repeat || !state.taskCount) queueTask(TASK_BY_KEY[key]);
  } else {
    return;
  }
  event.preventDefault();
};

queueTask(loadRuns);
