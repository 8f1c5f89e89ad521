//! Undirected graphs with weighted vertices and edges, stored as adjacency arrays.

/// No vertex.
const NONE: u32 = u32::MAX;

/// One direction of an edge.
#[derive(Clone, Copy, Debug)]
pub struct Edge {
    pub to: u32,
    pub weight: i64,
}

/// A graph without loops or parallel edges.
#[derive(Clone, Debug)]
pub struct TrafficGraph {
    starts: Vec<usize>,
    links: Vec<Edge>,
    /// How many ranks each vertex stands for.
    sizes: Vec<u32>,
}

impl TrafficGraph {
    /// The graph with these edges. The weights of parallel edges add up, and loops are dropped.
    pub fn new(vertices: u32, edges: impl Iterator<Item = (u32, u32, i64)> + Clone) -> Self {
        let edges = edges.filter(|(a, b, _)| a != b);
        let mut starts = vec![0; vertices as usize + 1];
        for (a, b, _) in edges.clone() {
            starts[a as usize] += 1;
            starts[b as usize] += 1;
        }
        // Counting sort: each entry of `starts` first becomes the end of its vertex's links, and
        // moves back to their start as they are filled in.
        let mut total = 0;
        for start in &mut starts {
            total += *start;
            *start = total;
        }
        let mut links = vec![Edge { to: NONE, weight: 0 }; total];
        for (from, to, weight) in edges.flat_map(|(a, b, weight)| [(a, b, weight), (b, a, weight)])
        {
            starts[from as usize] -= 1;
            links[starts[from as usize]] = Edge { to, weight };
        }
        let unmerged = Self { starts, links, sizes: vec![1; vertices as usize] };
        let alone: Vec<_> = unmerged.vertices().map(|vertex| [vertex; 2]).collect();
        unmerged.contracted(&alone).0
    }

    fn with_capacity(vertices: usize, links: usize) -> Self {
        let mut starts = Vec::with_capacity(vertices + 1);
        starts.push(0);
        Self { starts, links: Vec::with_capacity(links), sizes: Vec::with_capacity(vertices) }
    }

    pub fn len(&self) -> usize {
        self.sizes.len()
    }

    /// Vertices plus links: the cost of one traversal.
    pub fn bulk(&self) -> usize {
        self.len() + self.links.len()
    }

    pub fn vertices(&self) -> std::ops::Range<u32> {
        0..self.len() as u32
    }

    pub fn size(&self, vertex: u32) -> u32 {
        self.sizes[vertex as usize]
    }

    pub fn links(&self, vertex: u32) -> &[Edge] {
        &self.links[self.starts[vertex as usize]..self.starts[vertex as usize + 1]]
    }

    /// The graph on `vertices` alone, numbered in that order. `number` gives the new number of
    /// each vertex that is among them.
    pub fn induced(&self, vertices: &[u32], number: impl Fn(u32) -> Option<u32>) -> Self {
        let links = vertices.iter().map(|&vertex| self.links(vertex).len()).sum();
        let mut graph = Self::with_capacity(vertices.len(), links);
        for &vertex in vertices {
            let kept = |link: &Edge| Some(Edge { to: number(link.to)?, weight: link.weight });
            graph.links.extend(self.links(vertex).iter().filter_map(kept));
            graph.starts.push(graph.links.len());
            graph.sizes.push(self.size(vertex));
        }
        graph
    }

    /// The graph with a vertex for each of `pairs`, and each old vertex's new number.
    ///
    /// Every vertex is in one pair, perhaps with itself.
    pub fn contracted(&self, pairs: &[[u32; 2]]) -> (Self, Vec<u32>) {
        let mut parents = vec![NONE; self.len()];
        for (parent, pair) in (0..).zip(pairs) {
            for &vertex in pair {
                parents[vertex as usize] = parent;
            }
        }
        let mut graph = Self::with_capacity(pairs.len(), self.links.len());
        // For each new vertex, the index just past the latest link to it. A value of at most
        // `start` belongs to an earlier pair.
        let mut latest = vec![0; pairs.len()];
        for (parent, pair) in (0..).zip(pairs) {
            let (start, mut size) = (graph.links.len(), 0);
            for &vertex in &pair[..if pair[0] == pair[1] { 1 } else { 2 }] {
                size += self.size(vertex);
                for &Edge { to, weight } in self.links(vertex) {
                    let to = parents[to as usize];
                    if latest[to as usize] > start {
                        graph.links[latest[to as usize] - 1].weight += weight;
                    } else if to != parent {
                        graph.links.push(Edge { to, weight });
                        latest[to as usize] = graph.links.len();
                    }
                }
            }
            graph.starts.push(graph.links.len());
            graph.sizes.push(size);
        }
        (graph, parents)
    }

    /// A breadth-first search from `start`, restarted from any vertex that it did not reach.
    /// Returns the vertices in the order visited, and each vertex's distance from the root of its
    /// search.
    pub fn breadth_first(&self, start: u32) -> (Vec<u32>, Vec<u32>) {
        let mut order = Vec::with_capacity(self.len());
        let mut steps = vec![NONE; self.len()];
        let mut done = 0;
        for root in [start].into_iter().chain(self.vertices()) {
            if steps[root as usize] == NONE {
                steps[root as usize] = 0;
                order.push(root);
            }
            while let Some(&vertex) = order.get(done) {
                done += 1;
                for link in self.links(vertex) {
                    if steps[link.to as usize] == NONE {
                        steps[link.to as usize] = steps[vertex as usize] + 1;
                        order.push(link.to);
                    }
                }
            }
        }
        (order, steps)
    }
}
