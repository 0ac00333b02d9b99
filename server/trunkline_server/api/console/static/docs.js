// Swagger UI, with the key that the console was given.

import { byId, keyHeader, request } from "./page.js";

const reply = await request("openapi.json");
if (reply.status === 401) {
  byId("locked").hidden = false;
} else {
  SwaggerUIBundle({
    domNode: byId("api"),
    spec: { ...(await reply.json()), servers: [{ url: new URL(".", location).href }] },
    deepLinking: true,
    requestInterceptor: (call) => ({ ...call, headers: { ...call.headers, ...keyHeader() } }),
  });
}
