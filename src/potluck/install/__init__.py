"""Getting this machine an engine, which is a build of libllama, and Potluck onto other machines."""
