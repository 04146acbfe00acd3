// Updates server-rendered elements in place, so that focus, scroll position and unsent edits are kept.

export function parseElement(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  return template.content.firstElementChild;
}

/** Change the node `current` to match the node `target`. */
export function patchNode(current, target) {
  if (current.nodeName !== target.nodeName) {
    current.replaceWith(target);
  } else if (current.nodeType !== Node.ELEMENT_NODE) {
    if (current.nodeValue !== target.nodeValue) current.nodeValue = target.nodeValue;
  } else if (!current.isEqualNode(target)) {
    // A field's content is replaced only if the server has changed it.
    const newValue = current.defaultValue === target.defaultValue ? undefined : target.defaultValue;
    patchAttributes(current, target);
    patchChildren(current, target);
    if (newValue !== undefined) current.value = newValue;
  }
}

function patchAttributes(current, target) {
  for (const name of current.getAttributeNames()) {
    if (name !== "open" && !target.hasAttribute(name)) current.removeAttribute(name);
  }
  for (const { name, value } of target.attributes) {
    if (current.getAttribute(name) !== value) current.setAttribute(name, value);
  }
}

function patchChildren(current, target) {
  const currentChildren = [...current.childNodes];
  const targetChildren = [...target.childNodes];
  targetChildren.forEach((child, index) => {
    if (index < currentChildren.length) patchNode(currentChildren[index], child);
    else current.append(child);
  });
  for (const child of currentChildren.slice(targetChildren.length)) child.remove();
}
