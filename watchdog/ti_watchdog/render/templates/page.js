for (const button of document.querySelectorAll("button.copy")) {
  button.hidden = false;
  button.addEventListener("click", async () => {
    const command = button.previousElementSibling;
    getSelection().selectAllChildren(command);
    // Over plain HTTP on a network, browsers offer only the older call.
    const copied = navigator.clipboard
      ? await navigator.clipboard.writeText(command.textContent).then(() => true, () => false)
      : document.execCommand("copy");
    button.textContent = copied ? "Copied" : "Selected";
    setTimeout(() => { button.textContent = "Copy"; }, 2000);
  });
}
// The overview keeps itself current, except while someone is using it.
if (document.querySelector("[data-refresh]")) {
  let isEdited = false;
  addEventListener("input", () => { isEdited = true; });
  setInterval(() => {
    const isInUse = document.activeElement.form || document.querySelector("details[open]");
    if (!isEdited && !isInUse && getSelection().isCollapsed) location.reload();
  }, 10000);
}
// On a narrow screen the graph scrolls sideways: start at the hole.
for (const hole of document.querySelectorAll(".node.focus")) {
  const frame = hole.closest(".picture");
  const [inner, outer] = [hole.getBoundingClientRect(), frame.getBoundingClientRect()];
  frame.scrollLeft = inner.left - outer.left - (outer.width - inner.width) / 2;
}
