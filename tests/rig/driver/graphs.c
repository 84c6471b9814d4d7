/* Graphs. One runs its nodes in the order in which they were added, with the arguments that they had then. */
#include "mock.h"

CUgraphNode add_node(CUgraph graph, work what) {
  graph->nodes = realloc(graph->nodes, (graph->count + 1) * sizeof *graph->nodes);
  return graph->nodes[graph->count++] = memcpy(malloc(sizeof what), &what, sizeof what);
}

static CUgraph copy_of(CUgraph graph) {
  CUgraph copy = NEW(struct CUgraph_st, 0);
  for (size_t i = 0; i < graph->count; i++) {
    CUgraphNode node = add_node(copy, *graph->nodes[i]);
    node->origin = graph->nodes[i];
    if (node->kind == GRAPH) node->graph = copy_of(node->graph);
  }
  return copy;
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
  *graph = NEW(struct CUgraph_st, 0);
  return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
  if (!nodes || *count > graph->count) *count = graph->count;
  if (nodes) memcpy(nodes, graph->nodes, *count * sizeof *nodes);
  return CUDA_SUCCESS;
}

CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
  return cuGraphGetNodes(&(struct CUgraph_st){graph->count > 0, graph->nodes}, nodes, count);
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType *type) {
  static const CUgraphNodeType types[] = {[NOTHING] = CU_GRAPH_NODE_TYPE_EMPTY, [LAUNCH] = CU_GRAPH_NODE_TYPE_KERNEL,
                                          [COPY] = CU_GRAPH_NODE_TYPE_MEMCPY,   [FILL] = CU_GRAPH_NODE_TYPE_MEMSET,
                                          [GRAPH] = CU_GRAPH_NODE_TYPE_GRAPH};
  *type = types[node->kind];
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
  *executable = (CUgraphExec)copy_of(graph);
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  TRY(note("graph", 0, stream));
  return submit(__func__, stream, (work){GRAPH, .graph = (CUgraph)executable});
}

/* Adding nodes. */

static CUresult describe_copy(const CUDA_MEMCPY3D *p, work *what) {
  bool is_flat = p->Height == 1 && p->Depth == 1 && !p->srcXInBytes && !p->dstXInBytes;
  bool is_on_device = p->srcMemoryType == CU_MEMORYTYPE_DEVICE && p->dstMemoryType == CU_MEMORYTYPE_DEVICE;
  REQUIRE(is_flat && is_on_device, CUDA_ERROR_NOT_SUPPORTED, "this kind of copy is not modelled");
  *what = (work){COPY, .copy = {(void *)p->dstDevice, (void *)p->srcDevice, p->WidthInBytes}};
  return CUDA_SUCCESS;
}

static CUresult describe_fill(const CUDA_MEMSET_NODE_PARAMS *p, work *what) {
  REQUIRE(p->height == 1, CUDA_ERROR_NOT_SUPPORTED, "a fill of several rows is not modelled");
  *what = (work){FILL, .fill = {(char *)p->dst, p->width, p->elementSize, p->value}};
  return CUDA_SUCCESS;
}

/* The structures for a kernel and a fill start with the fields of their older forms. */
static CUresult describe_node(const CUgraphNodeParams *p, work *what) {
  switch (p->type) {
    case CU_GRAPH_NODE_TYPE_KERNEL: return describe_launch((const CUDA_KERNEL_NODE_PARAMS *)&p->kernel, false, what);
    case CU_GRAPH_NODE_TYPE_MEMCPY: return describe_copy(&p->memcpy.copyParams, what);
    case CU_GRAPH_NODE_TYPE_MEMSET: return describe_fill((const CUDA_MEMSET_NODE_PARAMS *)&p->memset, what);
    case CU_GRAPH_NODE_TYPE_GRAPH: *what = (work){GRAPH, .graph = p->graph.graph}; return CUDA_SUCCESS;
    case CU_GRAPH_NODE_TYPE_EMPTY: *what = (work){NOTHING}; return CUDA_SUCCESS;
    default: return refuse(CUDA_ERROR_NOT_SUPPORTED, "graph nodes of type %d are not modelled", p->type);
  }
}

#define NEW_NODE CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies, size_t dependency_count

CUresult cuGraphAddEmptyNode(NEW_NODE) {
  *node = add_node(graph, (work){NOTHING});
  return CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode(NEW_NODE, const CUDA_KERNEL_NODE_PARAMS *parameters) {
  return describe_launch(parameters, false, *node = add_node(graph, (work){NOTHING}));
}

CUresult cuGraphAddMemcpyNode(NEW_NODE, const CUDA_MEMCPY3D *parameters, CUcontext context) {
  return describe_copy(parameters, *node = add_node(graph, (work){NOTHING}));
}

CUresult cuGraphAddMemsetNode(NEW_NODE, const CUDA_MEMSET_NODE_PARAMS *parameters, CUcontext context) {
  return describe_fill(parameters, *node = add_node(graph, (work){NOTHING}));
}

CUresult cuGraphAddChildGraphNode(NEW_NODE, CUgraph child) {
  *node = add_node(graph, (work){GRAPH, .graph = copy_of(child)});
  return CUDA_SUCCESS;
}

CUresult cuGraphAddNode_v2(CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies,
                           const CUgraphEdgeData *edges, size_t count, CUgraphNodeParams *parameters) {
  return describe_node(parameters, *node = add_node(graph, (work){NOTHING}));
}

/* Updating an executable graph, which may change arguments but not its shape. */

static CUgraphNode find_copy(CUgraph graph, CUgraphNode origin) {
  for (size_t i = 0; i < graph->count; i++) {
    CUgraphNode node = graph->nodes[i];
    if (node->origin == origin) return node;
    if (node->kind == GRAPH && (node = find_copy(node->graph, origin))) return node;
  }
  return NULL;
}

static bool have_one_shape(const work *a, const work *b) {
  if (a->kind != b->kind) return false;
  if (a->kind == LAUNCH) return a->launch.cooperative == b->launch.cooperative;
  if (a->kind != GRAPH) return true;
  bool is_same = a->graph->count == b->graph->count;
  for (size_t i = 0; is_same && i < a->graph->count; i++)
    is_same = have_one_shape(a->graph->nodes[i], b->graph->nodes[i]);
  return is_same;
}

static CUresult update(CUgraphExec executable, CUgraphNode origin, work what) {
  CUgraphNode node = find_copy((CUgraph)executable, origin);
  REQUIRE(node, CUDA_ERROR_INVALID_VALUE, "the node to update is not in this graph");
  REQUIRE(have_one_shape(node, &what), CUDA_ERROR_INVALID_VALUE, "an update changes the shape of a graph");
  *node = what;
  node->origin = origin;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS *parameters) {
  work what;
  TRY(describe_launch(parameters, false, &what));
  return update(executable, node, what);
}

CUresult cuGraphExecMemcpyNodeSetParams(CUgraphExec executable, CUgraphNode node, const CUDA_MEMCPY3D *parameters,
                                        CUcontext context) {
  work what;
  TRY(describe_copy(parameters, &what));
  return update(executable, node, what);
}

CUresult cuGraphExecMemsetNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                        const CUDA_MEMSET_NODE_PARAMS *parameters, CUcontext context) {
  work what;
  TRY(describe_fill(parameters, &what));
  return update(executable, node, what);
}

CUresult cuGraphExecChildGraphNodeSetParams(CUgraphExec executable, CUgraphNode node, CUgraph child) {
  return update(executable, node, (work){GRAPH, .graph = copy_of(child)});
}

CUresult cuGraphExecNodeSetParams(CUgraphExec executable, CUgraphNode node, CUgraphNodeParams *parameters) {
  work what;
  TRY(describe_node(parameters, &what));
  if (what.kind == GRAPH) what.graph = copy_of(what.graph);
  return update(executable, node, what);
}
