/** The page's element with this id, which must be of this kind. */
export function element<T extends HTMLElement>(id: string, kind: new () => T): T {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) throw new Error(`the page has no #${id}`);
  return found;
}

/** Always as text: much of what the page shows comes from the user's files or the model. */
export function setText(id: string, text: string): void {
  element(id, HTMLElement).textContent = text;
}
