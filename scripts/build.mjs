import { buildWeb, installTools } from "./steps.mjs";

installTools();
buildWeb();
