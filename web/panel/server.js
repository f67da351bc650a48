// Calls Kiln's routes. A refusal becomes an error with the server's reason.

import { api } from "../../../scripts/api.js";

export async function request(method, route) {
  const response = await api.fetchApi(`/kiln/${route}`, { method, cache: "no-store" });
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  throw new Error(answer.error ?? `The server answered ${response.status}.`);
}

export async function get(route) {
  return (await request("GET", route)).json();
}

export async function post(route) {
  return (await request("POST", route)).json();
}
