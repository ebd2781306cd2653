// Builds the page's elements. Every text enters as a text node, so a cell value is never parsed as HTML.
"use strict";

const MAX_VALUE_LENGTH = 200; // characters
const DESCRIPTION_BY_ACTION = {
  filled: "The run filled these empty cells.",
  repaired: "The run replaced these values.",
  nulled: "The run emptied these cells.",
  flagged: "The run kept these values, and doubts them.",
  left_empty: "The run left these cells empty.",
};
const LABEL_BY_STATUS = {
  active: "active",
  unmatched: "not in this run's rows",
  lapsed: "lapsed: the source changed",
  superseded: "replaced by a later one",
  conflicting: "contradicted: not applied",
};

const getElement = (id) => document.getElementById(id);
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const formatCode = (code) => (code ?? "").replaceAll("_", " ");

function formatConfidence(confidence) {
  if (confidence === null) return "";
  return confidence > 0.99 && confidence < 1 ? ">99%" : `${Math.round(confidence * 100)}%`;
}

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createValue(text, className = "") {
  if (text === null) return createElement("span", { className: "null" }, "empty");
  const shown = text.length > MAX_VALUE_LENGTH ? `${text.slice(0, MAX_VALUE_LENGTH)}…` : text;
  return createElement("code", { className }, shown);
}

function createRow(properties, cells) {
  const wrapCell = (cell) => (cell instanceof HTMLTableCellElement ? cell : createElement("td", {}, cell));
  return createElement("tr", properties, ...cells.map(wrapCell));
}

function createPattern(group) {
  if (!group.is_uniform) {
    const noun = group.is_written ? "changes" : group.proposal_count ? "suggestions" : "cells without a suggestion";
    if (group.old_value === null || group.proposal === null) return [`Various ${noun}`];
    return ["Various, like ", createValue(group.old_value, "old"), " → ", createValue(group.proposal, "new")];
  }
  if (!group.proposal_count) return [createValue(group.old_value, "old"), ", no suggestion"];
  return [createValue(group.old_value, "old"), " → ", createValue(group.proposal, "new")];
}

function createGroupItem(group, onclick) {
  const facts = [group.column, formatCode(group.action), formatCode(group.reason)].join(" · ");
  const button = createElement(
    "button",
    { onclick },
    createElement("span", {}, ...createPattern(group)),
    createElement("b", { className: "number" }, formatCount(group.cell_count, "cell")),
    createElement("small", {}, createElement("i", { className: `dot ${group.action}` }), facts),
    createElement("small", { className: "number" }, formatConfidence(group.confidence)),
  );
  return createElement("li", {}, button);
}

function createCellRow(cell, onclick) {
  return createRow({ onclick }, [
    createElement("td", { className: "number" }, String(cell.row)),
    createValue(cell.old_value, "old"),
    cell.has_proposal ? createValue(cell.proposal, "new") : createElement("span", { className: "null" }, "none"),
    createElement("td", { className: "number" }, formatConfidence(cell.confidence)),
    createElement("td", { className: "muted", title: cell.evidence ?? "" }, cell.evidence ?? ""),
  ]);
}

function createDecisionRow(decision, onclick) {
  const statusClass = { active: "passed", lapsed: "failed", conflicting: "failed" }[decision.status] ?? "pending";
  return createRow({}, [
    decision.key ?? createElement("span", { className: "null" }, "every row"),
    decision.column,
    createValue(decision.source_value),
    createValue(decision.value, "new"),
    createElement("span", { className: `tag ${statusClass}` }, LABEL_BY_STATUS[decision.status]),
    decision.author ?? "",
    createElement("td", { className: "nowrap" }, (decision.decided_at ?? "").slice(0, 16).replace("T", " ")),
    createElement("button", { onclick }, "Withdraw"),
  ]);
}

// Shows the cell's row above its evidence rows, with the key, the cell's column and the matched columns first.
function renderEvidence(evidence, column, run) {
  const leadingNames = [...run.key, column, ...evidence.matched_names];
  const names = [...new Set([...leadingNames, ...run.column_names])].filter((name) => run.column_names.includes(name));
  const createSourceRow = ({ row, values }, className) => {
    const cells = names.map((name) => {
      const text = values[run.column_names.indexOf(name)];
      const role = name === column ? "subject" : evidence.matched_names.includes(name) ? "matched" : "";
      return createElement("td", { className: role, title: text ?? "" }, text ?? createValue(null));
    });
    return createRow({ className }, [createElement("td", { className: "number" }, String(row)), ...cells]);
  };
  const headings = names.map((name) => createElement("th", {}, name));
  const otherRows = evidence.evidence_rows.map((row) => createSourceRow(row, ""));
  getElement("evidence").replaceChildren(
    createElement("thead", {}, createRow({}, [createElement("th", { className: "number" }, "Row"), ...headings])),
    createElement("tbody", {}, createSourceRow(evidence.own_row, "own"), ...otherRows),
  );
  const relation = evidence.matched_names.length ? `the same ${evidence.matched_names.join(", ")}` : "that value";
  getElement("evidence-title").textContent =
    `Row ${evidence.own_row.row} of the source` + (otherRows.length ? `, and other rows with ${relation}` : "");
}

function renderEffect({ effect, inactive_count: inactiveCount }) {
  const describeCounts = (countByColumn) => {
    const entries = Object.entries(countByColumn);
    const total = entries.reduce((sum, [, count]) => sum + count, 0);
    const parts = entries.map(([name, count]) => `${count.toLocaleString("en")} in ${name}`);
    return total ? `${formatCount(total, "cell")} (${parts.join(", ")})` : "";
  };
  const [changed, withdrawn] = [effect.changed, effect.withdrawn].map(describeCounts);
  const sentences = [
    effect.error && `The next run will fail. ${effect.error}`,
    changed && `The next run changes ${changed}.`,
    withdrawn && `The next run cleans ${withdrawn} again, because their decisions were withdrawn.`,
    inactiveCount && `Not applied: ${formatCount(inactiveCount, "lapsed or contradicted decision")}.`,
  ].filter(Boolean);
  Object.assign(getElement("effect"), {
    hidden: false,
    className: effect.error ? "has-error" : changed || withdrawn ? "has-changes" : "",
    textContent: sentences.join(" ") || "The decisions so far change nothing in the next run.",
  });
}

function renderFilter(id, allLabel, countByValue, formatValue) {
  const select = getElement(id);
  const selected = select.value;
  const counts = Object.entries(selected ? { [selected]: 0, ...countByValue } : countByValue);
  const options = counts.map(([value, count]) => new Option(`${formatValue(value)} (${count.toLocaleString("en")})`, value));
  select.replaceChildren(new Option(allLabel, ""), ...options);
  select.value = selected;
}
