//! What one file may hold, and the words in which each excess is refused. `docs/plan.md` lists the same figures.

pub const MIB: usize = 1 << 20;
pub const MAX_FILE_BYTES: usize = 400 * MIB;
/// YAML has a lower limit than JSON, because it is much slower to parse.
pub const MAX_YAML_BYTES: usize = 100 * MIB;
/// This is the API server's own limit on a request.
pub const MAX_OBJECT_BYTES: usize = 3 * MIB;
pub const MAX_OBJECTS: usize = 1_000_000;

pub fn oversized_object() -> String {
    format!("an object is over {} MiB, which is more than a cluster stores; remove it", MAX_OBJECT_BYTES / MIB)
}

pub fn too_many_objects() -> String {
    format!("it has over {MAX_OBJECTS} objects; leave out the kinds that bear on no plan")
}
