// Sort the rows by the column of `header`, or reverse them if they are already ascending. Empty cells sort last.
function sortByColumn(header) {
  const body = header.closest("table").tBodies[0];
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  const compareText = new Intl.Collator(undefined, { numeric: true }).compare;
  const keyedRows = Array.from(body.rows, (row) => {
    const cell = row.cells[header.cellIndex];
    return { row, text: cell.textContent, order: Number(cell.dataset.order) };
  });
  keyedRows.sort((a, b) => {
    if (!a.text || !b.text) return !a.text - !b.text;
    const [aIsText, bIsText] = [isNaN(a.order), isNaN(b.order)];
    return aIsText - bIsText || sign * (aIsText ? compareText(a.text, b.text) : a.order - b.order);
  });
  body.replaceChildren();
  for (const { row } of keyedRows) body.append(row);
  for (const other of header.parentNode.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
}

for (const header of document.querySelectorAll(".sortable th")) {
  header.addEventListener("click", () => sortByColumn(header));
}
