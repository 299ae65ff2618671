//! What one file may hold. JSON is measured as it goes by, before any of it is built in memory.

pub const MIB: usize = 1 << 20;
pub const MAX_FILE_BYTES: usize = 400 * MIB;
/// The API server's own limit on a request.
pub const MAX_OBJECT_BYTES: usize = 3 * MIB;
pub const MAX_DEPTH: usize = 64;
pub const MAX_OBJECTS: usize = 1_000_000;

#[derive(Default)]
pub struct Gauge {
    depth: usize,
    is_in_text: bool,
    is_escaped: bool,
    /// Whether the value at the second level is a list, as the `items` of a List are.
    is_in_items: bool,
    object_bytes: usize,
    objects: usize,
}

pub fn oversized_object() -> String {
    format!("an object is over {} MiB, which is more than a cluster stores; remove it", MAX_OBJECT_BYTES / MIB)
}

pub fn too_many_objects() -> String {
    format!("it has over {MAX_OBJECTS} objects; leave out the kinds that bear on no plan")
}

impl Gauge {
    /// The error names the limit that was passed.
    pub fn measure(&mut self, json: &[u8]) -> Result<(), String> {
        for byte in json {
            self.object_bytes += usize::from(self.is_in_text || !byte.is_ascii_whitespace());
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' => self.is_escaped = self.is_in_text,
                b'"' => self.is_in_text = !self.is_in_text,
                _ if self.is_in_text => {}
                b'{' | b'[' => {
                    self.depth += 1;
                    self.is_in_items = if self.depth == 2 { *byte == b'[' } else { self.is_in_items };
                }
                b'}' | b']' => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            let is_between = self.depth == 0 || self.depth == 2 && self.is_in_items && *byte == b',';
            if is_between && !self.is_in_text && self.object_bytes > 0 {
                (self.objects, self.object_bytes) = (self.objects + 1, 0);
            }
            if self.depth > MAX_DEPTH {
                return Err(format!("it is nested more than {MAX_DEPTH} levels deep, which no manifest is"));
            } else if self.object_bytes > MAX_OBJECT_BYTES {
                return Err(oversized_object());
            } else if self.objects > MAX_OBJECTS {
                return Err(too_many_objects());
            }
        }
        Ok(())
    }
}
