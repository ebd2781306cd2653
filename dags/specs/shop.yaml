workdir: ../data/work
tables:
  orders: {source: ../data/shop/orders.parquet, target: ../data/clean/shop_orders.parquet, key: [line_id]}
  customers: {source: ../data/shop/customers.parquet, target: ../data/clean/shop_customers.parquet, key: [id]}
  products: {source: ../data/shop/products.parquet, key: [id]}
foreign_keys: ["orders(customer_id) -> customers(id)", "orders(product_id) -> products(id)"]
formulas: ["orders.unit_price = products.list_price"]
