import com.fasterxml.jackson.databind.JavaType;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.lang.annotation.Annotation;
import java.lang.reflect.Method;
import java.lang.reflect.Parameter;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import javax.ws.rs.DefaultValue;
import javax.ws.rs.HttpMethod;
import javax.ws.rs.Path;
import javax.ws.rs.QueryParam;
import org.apache.pulsar.common.util.ObjectMapperFactory;

/** Prints the operations of Pulsar's v2 admin and lookup API, as its resource classes declare them: one JSON object a line. */
public class Operations {
    static final ObjectMapper JSON = ObjectMapperFactory.create();
    static final String[] ADMIN = {
        "Bookies", "BrokerStats", "Brokers", "Clusters", "MetadataMigration", "Namespaces", "NonPersistentTopics", "PersistentTopics",
        "ResourceGroups", "ResourceQuotas", "SchemasResource", "Tenants",
    };

    public static void main(String[] args) throws Exception {
        Map<String, Object> operations = new TreeMap<>();
        for (String name : ADMIN) {
            describe("/admin/v2", Class.forName("org.apache.pulsar.broker.admin.v2." + name), operations);
        }
        describe("/lookup", Class.forName("org.apache.pulsar.broker.lookup.v2.TopicLookup"), operations);
        for (Object operation : operations.values()) {
            System.out.println(JSON.writeValueAsString(operation));
        }
    }

    static void describe(String root, Class<?> resource, Map<String, Object> operations) throws Exception {
        for (Method method : resource.getMethods()) {
            Method declared = annotated(resource, method);
            if (declared == null) {
                continue;
            }
            Path own = declared.getAnnotation(Path.class);
            String path = (root + "/" + resource.getAnnotation(Path.class).value() + "/" + (own == null ? "" : own.value()))
                .replaceAll("/+", "/").replaceAll("/$", "");
            Map<String, Object> operation = new TreeMap<>(Map.of("method", verb(declared), "path", path));
            Map<String, Object> query = new TreeMap<>();
            for (Parameter parameter : declared.getParameters()) {
                QueryParam name = parameter.getAnnotation(QueryParam.class);
                DefaultValue absent = parameter.getAnnotation(DefaultValue.class);
                if (name != null) {
                    Object shape = shape(JSON.constructType(parameter.getParameterizedType()), 0);
                    query.put(name.value(), new TreeMap<>(absent == null ? Map.of("type", shape) : Map.of("type", shape, "default", absent.value())));
                } else if (Arrays.stream(parameter.getAnnotations()).noneMatch(a -> a.annotationType().getName().startsWith("javax.ws.rs"))) {
                    operation.put("body", shape(JSON.constructType(parameter.getParameterizedType()), 0));
                }
            }
            if (!query.isEmpty()) {
                operation.put("query", query);
            }
            operations.putIfAbsent(path + " " + verb(declared), operation);
        }
    }

    /** Returns the declaration that carries a method's annotations, which an override inherits, or null if it is no operation. */
    static Method annotated(Class<?> resource, Method method) {
        for (Class<?> c = resource; c != null; c = c.getSuperclass()) {
            try {
                Method declared = c.getDeclaredMethod(method.getName(), method.getParameterTypes());
                if (verb(declared) != null) {
                    return declared;
                }
            } catch (NoSuchMethodException e) {
                continue;
            }
        }
        return null;
    }

    static String verb(Method method) {
        for (Annotation annotation : method.getAnnotations()) {
            HttpMethod verb = annotation.annotationType().getAnnotation(HttpMethod.class);
            if (verb != null) {
                return verb.value();
            }
        }
        return null;
    }

    /** Describes a type as Jackson reads it: a name for a scalar, [element] for a list, {"*": value} for a map, and otherwise its fields. */
    static Object shape(JavaType type, int depth) throws Exception {
        Class<?> raw = type.getRawClass();
        if (raw.isEnum()) {
            List<String> names = new ArrayList<>();
            for (Object constant : raw.getEnumConstants()) {
                names.add(((Enum<?>) constant).name());
            }
            return String.join("|", names);
        }
        if (type.isMapLikeType()) {
            return Map.of("*", shape(type.getContentType(), depth + 1));
        }
        if (type.isContainerType()) {
            return List.of(shape(type.getContentType(), depth + 1));
        }
        if (raw.isPrimitive() || raw.getName().startsWith("java.") || depth > 4) {
            return raw.getSimpleName().toLowerCase().replace("integer", "int");
        }
        JavaType concrete = JSON.getDeserializationContext().getFactory().mapAbstractType(JSON.getDeserializationConfig(), type);
        Map<String, Object> fields = new TreeMap<>();
        // A client writes what it can get, and the server may set a private field for that.
        var properties = new ArrayList<>(JSON.getSerializationConfig().introspect(concrete).findProperties());
        properties.addAll(JSON.getDeserializationConfig().introspect(concrete).findProperties());
        for (var property : properties) {
            Class<?> held = property.getRawPrimaryType();
            if (!held.isAssignableFrom(raw) && !held.getName().startsWith("io.opentelemetry")) {
                fields.put(property.getName(), shape(property.getPrimaryType(), depth + 1));
            }
        }
        return fields;
    }
}
