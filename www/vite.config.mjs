// Relative addresses, so that the built page works from any sub-path.
export default { base: "./", worker: { format: "es" } };
