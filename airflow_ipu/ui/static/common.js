const REFRESH_MS = 3000;

// Children are appended as nodes or as text, never parsed as HTML.
export function el(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter((child) => child !== null && child !== undefined && child !== false));
  return node;
}

export function duration(seconds) {
  const s = Math.max(0, Math.round(seconds));
  if (s < 60) return `${s}s`;
  if (s < 3600) return `${Math.floor(s / 60)}m ${s % 60}s`;
  if (s < 86400) return `${Math.floor(s / 3600)}h ${Math.floor((s % 3600) / 60)}m`;
  return `${Math.floor(s / 86400)}d ${Math.floor((s % 86400) / 3600)}h`;
}

export function show(...nodes) {
  document.getElementById("content").replaceChildren(...nodes.filter(Boolean));
}

export async function keepFresh(url, draw) {
  const problem = document.getElementById("problem");
  for (;;) {
    // Drawing again would drop text that the reader is selecting.
    if (!document.hidden && getSelection().toString() === "") {
      try {
        const response = await fetch(url);
        const reasons = { 401: "Your session has ended. Log in again.", 403: "You may not see this.", 404: "There is no such task instance." };
        if (!response.ok) throw new Error(reasons[response.status] ?? `Airflow answered ${response.status}.`);
        draw(await response.json());
        problem.hidden = true;
      } catch (error) {
        problem.textContent = error instanceof TypeError ? "Airflow cannot be reached. Trying again." : error.message;
        problem.hidden = false;
      }
    }
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  }
}

function followTheme() {
  const host = parent.document.documentElement;
  const dark = parent === window ? matchMedia("(prefers-color-scheme: dark)").matches : host.classList.contains("dark");
  document.documentElement.classList.toggle("dark", dark);
}

followTheme();
if (parent !== window) {
  document.body.style.fontFamily = parent.getComputedStyle(parent.document.body).fontFamily;
  new MutationObserver(followTheme).observe(parent.document.documentElement, { attributeFilter: ["class"] });
}
