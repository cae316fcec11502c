// The entry point. formatting/bundle.py joins it, and all that it imports, into one script.
import { startExplorers } from "./explorer.js";
import { startTensorLists } from "./tensor_list.js";

// A notebook may run a script apart from its own output, so this starts all that is not yet started.
startExplorers(document);
startTensorLists(document);
