const search = document.getElementById("search");
const action = document.getElementById("action");
const rows = [...document.querySelectorAll("#changes tbody tr")];
const texts = rows.map((row) => [...row.querySelectorAll(":scope > :not(.context)")].map((cell) => cell.textContent).join(" ").toLowerCase());

function filterRows() {
  const words = search.value.toLowerCase().split(/\s+/);
  rows.forEach((row, index) => {
    const matchesAction = !action.value || row.dataset.action === action.value;
    row.hidden = !(matchesAction && words.every((word) => texts[index].includes(word)));
  });
  document.getElementById("shown").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
}

search?.addEventListener("input", filterRows);
action?.addEventListener("change", filterRows);
